"""Keeps the files that come from a package index, so that resolving and building download each of them once."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from nightly.registry.repository import digest_of
from nightly.support.files import write_atomic

_KEPT_FOR = 3 * 86400  # seconds since its last use; a nightly wheel can have a gigabyte


class Downloads:
    """A folder for each download, in which the file is named by its SHA-256."""

    def __init__(self, checkouts: Path) -> None:
        """They lie among the checkouts, so that one of those can have a hard link instead of a copy."""
        self._folder = checkouts / ".downloads"

    def get(self, identity: str, fetch: Callable[[IO[bytes]], object]) -> Path:
        """The file of this identity, which is fetched unless it is here."""
        import filelock

        folder = self._folder / identity
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
        write_atomic(self._folder / ".gitignore", "*\n")
        with filelock.FileLock(folder / ".lock"):  # several cells may take one file
            if found := next(folder.glob("[0-9a-f]*"), None):
                return found
            self._drop_old()
            partial = folder / ".partial"
            with partial.open("wb") as file:
                fetch(file)
            return partial.rename(folder / digest_of(partial).removeprefix("sha256:"))

    def with_hash(self, sha256: str) -> Path | None:
        """The file that has this hash, if it is here and whole."""
        for path in self._folder.glob(f"*/{sha256}"):
            if digest_of(path) == f"sha256:{sha256}":
                return path
            path.unlink()
        return None

    def _drop_old(self) -> None:
        for folder in self._folder.glob("[0-9a-f]*"):
            if folder.stat().st_mtime < time.time() - _KEPT_FOR:
                shutil.rmtree(folder, ignore_errors=True)
