"""Reads the listing that mount.sh makes of a cache mount."""

import re
import stat
from collections.abc import Iterator
from pathlib import Path

from nightly.support.cachefile import CCACHE_ENTRY, CacheFile

# ccache keeps its counters in files named `stats`, one number a line. These are the lines that matter here.
_MISSES, _HITS, _ZEROED_AT = 5, (9, 23), 32

# The same names as in mount.sh.
_CCACHE_ENTRY = re.compile(rb"/[0-9a-f]/[0-9a-f]/(.*[0-9a-v]{8}[RMW]|[0-9a-f]{38})$")
_CCACHE_SCRAP = re.compile(rb"(tmp|lock)(/|$)|[0-9a-f](/|$)")


class Listing:
    """A mount's id, files and ccache counters at one moment."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.mount_id = (folder / "id").read_text().strip()
        self.clock = int((folder / "clock").read_text())  # the builder's
        self.counters = (folder / "counters").read_text(errors="replace")

    def files(self) -> Iterator[CacheFile]:
        """Yields the mount's files, less ccache's counters, locks and temporary files."""
        checksums = self._checksums()
        roots = {root.encode() for root in re.findall(r"^(.*?)(?:[0-9a-f]/)+stats:1:", self.counters, re.M)}
        with (self._folder / "files").open("rb") as lines:
            for line in lines:
                mode, size, mtime, inode, links, path = line[:-1].split(b" ", 5)
                kind = stat.S_IFMT(int(mode, 16))
                if kind == stat.S_IFREG and _CCACHE_ENTRY.search(path):
                    checksum = CCACHE_ENTRY
                elif any(path.startswith(root) and _is_scrap(path[len(root) :], kind) for root in roots):
                    continue
                elif kind == stat.S_IFDIR:
                    size, checksum = b"0", "folder"
                else:
                    checksum = f"{checksums[hash(path)]:x}" if hash(path) in checksums else f"time{int(mtime)}"
                linked = kind == stat.S_IFREG and links != b"1"
                if path != b".":
                    yield CacheFile(path[2:], int(size), int(mtime), checksum, hash(inode) if linked else 0)

    def _checksums(self) -> dict[int, int]:
        """Numbers take a third of the memory that the texts would."""
        with (self._folder / "checksums").open("rb") as lines:
            return {hash(line[34:-1]): int(line[:15], 16) for line in lines if not line.startswith(b"\\")}


def _is_scrap(path: bytes, kind: int) -> bool:
    in_ccaches_folders = _CCACHE_SCRAP.match(path)
    own = kind == stat.S_IFDIR or re.search(rb"^(tmp|lock)/|/stats|\.tmp\b|\.lock$|\.alive$|/CACHEDIR", path)
    return bool(in_ccaches_folders and own)


def ccache_counts(before: str, after: str) -> tuple[int, int] | None:
    """Returns the hits and misses between two listings' counters, or None if this is not a ccache folder."""

    def parse(dump: str) -> dict[tuple[str, int], int]:
        return {(file, int(line)): int(count) for file, line, count in re.findall(r"^(.*):(\d+):(\d+)$", dump, re.M)}

    old, new = parse(before), parse(after)

    def growth(*lines: int) -> int:
        return sum(
            count - (old.get((file, line), 0) if old.get((file, _ZEROED_AT)) == new.get((file, _ZEROED_AT)) else 0)
            for (file, line), count in new.items()
            if line in lines
        )

    return (max(0, growth(*_HITS)), max(0, growth(_MISSES))) if new else None
