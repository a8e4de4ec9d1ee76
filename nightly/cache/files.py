"""One file of a cache, as both the builder and the store describe it."""

from typing import NamedTuple

CCACHE_ENTRY = ""


class CacheFile(NamedTuple):
    """A file, a symbolic link or an empty folder. Two with the same path, size and checksum count as equal.

    ccache names an entry after its content and touches it on every hit. Its entries therefore need no checksum and
    have CCACHE_ENTRY for one, and they are the only files whose time shows that a build used them.
    """

    path: bytes
    size: int
    mtime: int
    checksum: str
    inode: int = 0  # only of a file that has hard links


def new_folders(path: bytes, seen: set[bytes]) -> list[bytes]:
    """Returns the folders on the way to a path that are not in `seen`, outermost first, and adds them to it."""
    parent = path.rpartition(b"/")[0]
    if not parent or parent in seen:
        return []
    seen.add(parent)
    return [*new_folders(parent, seen), parent]
