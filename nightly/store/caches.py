"""Caches that travel: tar archives in the store, for compilers and for kernels alike.

An archive is named `files-PREFIX.KEY.STAMP`. Each save takes a new name, so no writer overwrites another.
"""

import contextlib
import functools
import tarfile
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nightly.config.lock import Versioned
from nightly.store.documents import Documents
from nightly.store.records import in_scope, split_scope
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.files import below_top

# What can go wrong with a cache. All of it only costs time.
CACHE_ERRORS = (NightlyError, OSError, EOFError, TimeoutError, tarfile.TarError, zlib.error)


class Archive(NamedTuple):
    scope: str
    prefix: str
    key: str
    stamp: int  # milliseconds since the epoch

    @classmethod
    def parse(cls, name: str) -> "Archive | None":
        scope, rest = split_scope(name)
        parts = rest.removeprefix("files-").split(".")
        if rest.startswith("files-") and len(parts) == 3 and parts[2].isdigit():
            return cls(scope, parts[0], parts[1], int(parts[2]))
        return None

    @property
    def name(self) -> str:
        return in_scope(self.scope, f"files-{self.prefix}.{self.key}.{self.stamp}")


def best(archives: Iterable[Archive], scope: str, prefix: str, key: str) -> Archive | None:
    """The exact key first, else the newest with the prefix. A scope also reads the real nights' archives."""
    usable = (archive for archive in archives if archive.prefix == prefix and archive.scope in ("", scope))
    return max(usable, key=lambda archive: (archive.key == key, archive.stamp), default=None)


class Caches:
    def __init__(self, documents: Documents, scope: str) -> None:
        self.documents, self.scope = documents, scope
        self._saved: list[Archive] = []

    @functools.cached_property
    def _at_start(self) -> list[Archive]:
        return [archive for name in self.documents.names() if (archive := Archive.parse(name))]

    def find(self, prefix: str, key: str) -> Archive | None:
        mine = [archive for archive in self._saved if (archive.prefix, archive.key) == (prefix, key)]
        return best([*self._at_start, *mine], self.scope, prefix, key)

    def download(self, archive: Archive, path: Path) -> None:
        self.documents.download(archive.name, path)

    def new(self, prefix: str, key: str) -> Archive:
        previous = self.find(prefix, key)
        return Archive(self.scope, prefix, key, max(time.time_ns() // 10**6, previous.stamp + 1 if previous else 0))

    def save(self, archive: Archive, path: Path) -> None:
        previous = self.find(archive.prefix, archive.key)
        self.documents.put(archive.name, Versioned().model_dump_json().encode(), path)
        self._saved.append(archive)
        if previous and previous[:3] == archive[:3]:
            with contextlib.suppress(NightlyError):  # `prune` gets it later
                self.documents.delete(previous.name)


def survivors(entries: Mapping[PurePosixPath, tuple[float, int]], cap: int) -> set[PurePosixPath]:
    """The newest entries, given as time and size, that fit under the cap. One that never could is passed over."""
    kept = set()
    room = cap
    for path, (_, size) in sorted(entries.items(), key=lambda entry: entry[1][0], reverse=True):
        if size <= cap:
            if (room := room - size) < 0:
                break
            kept.add(path)
    return kept


def pack(parts: Sequence[Path], packed: Path, cap: int, whole_folders: bool) -> None:
    """Joins tar files into one under the cap; of two equal paths the newer stays. All gain the top folder `cache`.

    A kernel is several files in one folder, and half a kernel is worse than none: hence `whole_folders`.
    """
    with contextlib.ExitStack() as stack:
        members: dict[PurePosixPath, tuple[tarfile.TarFile, tarfile.TarInfo]] = {}
        for part in parts:
            archive = stack.enter_context(tarfile.open(part))
            for member in archive:
                path = below_top(member.name)
                if path and (path not in members or members[path][1].mtime <= member.mtime):
                    members[path] = archive, member

        def entry_of(path: PurePosixPath) -> PurePosixPath:
            return path.parent if whole_folders and len(path.parts) > 1 else path

        entries: dict[PurePosixPath, tuple[float, int]] = defaultdict(lambda: (0, 0))
        for path, (_, member) in members.items():
            if member.isfile():
                newest, size = entries[entry_of(path)]
                entries[entry_of(path)] = max(newest, member.mtime), size + member.size
        kept = survivors(entries, cap)
        written = stack.enter_context(tarfile.open(packed, "w:gz", compresslevel=1, format=tarfile.GNU_FORMAT))
        for path, (archive, member) in members.items():
            stop.check()
            if member.isdir() or member.issym() or (member.isfile() and entry_of(path) in kept):
                member.name = f"cache/{path}"
                written.addfile(member, archive.extractfile(member) if member.isfile() else None)


class KernelCache:
    """One cache during one run. Every check works on a copy, and the copies are merged in one at a time."""

    def __init__(self, caches: Caches, prefix: str, key: str, cap: int, folder: Path) -> None:
        self._caches, self._prefix, self._key, self._cap = caches, prefix, key, cap
        self._file = folder / f"{prefix}.{key}.tar.gz"
        self._writer = threading.Lock()
        self._fetched = self._changed = False

    def current(self) -> Path | None:
        with self._writer:
            if not self._fetched:
                self._fetched = True
                if archive := self._caches.find(self._prefix, self._key):
                    self._caches.download(archive, self._file.with_suffix(".part"))
                    self._replace_by([self._file.with_suffix(".part")])
            return self._file if self._file.exists() else None

    def merge(self, copy: Path) -> None:
        with self._writer:
            self._replace_by([path for path in (self._file, copy) if path.exists()])
            self._changed = True

    def save(self) -> None:
        with self._writer:
            if self._changed:
                self._caches.save(self._caches.new(self._prefix, self._key), self._file)
                self._changed = False

    def _replace_by(self, parts: list[Path]) -> None:
        pack(parts, self._file.with_suffix(".new"), self._cap, whole_folders=True)
        self._file.with_suffix(".new").replace(self._file)
