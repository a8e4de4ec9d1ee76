"""Reads an upstream's commits and small files through shallow, blobless clones."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nightly.config.yamlfile import decode
from nightly.resolve.git import CHECKOUT_TIMEOUT, Git
from nightly.support.errors import NightlyError, TransientError

MAX_FILE = 4096
# Blobless but for files as short as a version or a pin, which saves connecting again for those.
TINY_BLOBS = "--filter=blob:limit=80"
_FETCH = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules")
_EVERYTHING = ("+refs/heads/*:refs/all/heads/*", "+refs/tags/*:refs/all/tags/*")


class Commit(NamedTuple):
    id: str
    subject: str


@contextlib.contextmanager
def clone(url: str) -> Iterator[Git]:
    with tempfile.TemporaryDirectory(prefix="nightly-", ignore_cleanup_errors=True) as folder:
        yield Git.create(Path(folder), url, "--bare")


def fetch(git: Git, ref: str, *options: str, timeout: float = CHECKOUT_TIMEOUT) -> str:
    """Fetches one commit by branch, tag or id, and gives its full id."""
    try:
        git(*_FETCH, "--depth=1", *options, "origin", ref, timeout=timeout)
        return git("rev-parse", "--verify", "FETCH_HEAD^{commit}")
    except TransientError:
        raise
    except NightlyError as error:
        if not re.search(r"not our ref|find remote ref|unadvertised object", str(error)):
            raise
    # A server gives no commit by a short id, and an old one none by any id: look through the history.
    if re.fullmatch(r"[0-9a-fA-F]{4,64}", ref):
        git(*_FETCH, "--filter=tree:0", "origin", *_EVERYTHING, timeout=timeout)
        found = [commit for commit in git("rev-list", "--all").split() if commit.startswith(ref.lower())]
        if len(found) == 1:
            return found[0]
    raise NightlyError(f"{git.url} has no branch, tag or single commit {ref!r}")


def read_files(git: Git, commit: str, paths: Sequence[str]) -> dict[str, str | NightlyError]:
    """Each file's text without the white space round it, or why it cannot be had."""
    normal = {path: str(PurePosixPath(path)) for path in paths}
    listed = git("ls-tree", "-z", commit, "--", *normal.values()) if paths else ""
    entries = {name: head.split() for head, _, name in (row.partition("\t") for row in listed.split("\0"))}
    blobs = {name: entry[2] for name, entry in entries.items() if entry and entry[0] in ("100644", "100755")}

    def read(path: str) -> str | NightlyError:
        where = f"{path} at {commit[:7]}"
        if path not in blobs:
            return NightlyError(
                f"{where} is a link or folder, not a file" if path in entries else f"there is no {where}"
            )
        if int(git("cat-file", "-s", blobs[path])) > MAX_FILE:
            return NightlyError(f"{where} is over {MAX_FILE} bytes, too long for a version or a pin")
        try:
            return decode(git.output("cat-file", "blob", blobs[path])).strip()
        except UnicodeDecodeError:
            return NightlyError(f"{where} is not text")

    return {path: read(normal[path]) for path in paths}


def commits_between(url: str, old: str, new: str) -> list[Commit]:
    """The first-parent commits after `old` up to `new`, oldest first."""
    with clone(url) as git:
        git(*_FETCH, "--filter=tree:0", "origin", old, new, timeout=CHECKOUT_TIMEOUT)
        log = git("log", "--first-parent", "--reverse", "--format=%H %s", f"{old}..{new}")
    return [Commit(*row.partition(" ")[::2]) for row in log.split("\n") if row]
