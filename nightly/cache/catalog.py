"""The catalog of a stored cache: its layers, and when each file in them was last used.

Machines that save at the same time each write a catalog of their own. Merging those loses nothing, so no lock is
needed. Time is counted in builds, not read from clocks, which differ between machines.
"""

import base64
import io
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field

from nightly.config.lock import Versioned

CCACHE_ENTRY = ""
DELETED = UNCHANGED = -1
# A cell that has not been built for this long no longer keeps its files alive.
_CELL_EXPIRES = timedelta(days=14)
_SIZES_KEPT = 7
_USUAL_SHARE = 0.7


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


class Blob(BaseModel):
    """Stored bytes, as an image's manifest and configuration name them."""

    media_type: str
    digest: str = Field(pattern="^sha256:[0-9a-f]{64}$")
    size: int
    diff_id: str


class Layer(BaseModel):
    """A tar file of some of a cache's files, and the index that lists them. Only the last two fields ever change."""

    id: str = Field(pattern="^[0-9a-f]{16}$")
    build: int  # of two layers with the same path, the later one counts
    file_bytes: int
    content: Blob
    index: Blob
    packed_from: str = ""  # the id of the mount
    # These have a number for each line of the index.
    last_used: str  # of a build, or DELETED
    mtimes: str = ""  # a time that the file was given later, which spares uploading it again, or UNCHANGED

    def lines(self) -> list[tuple[int, int]]:
        """Returns the last use and the later time of each file."""
        last_used = _unpack_numbers(self.last_used)
        mtimes = _unpack_numbers(self.mtimes) if self.mtimes else [UNCHANGED] * len(last_used)
        return list(zip(last_used, mtimes, strict=True))

    def with_lines(self, lines: Sequence[tuple[int, int]]) -> "Layer":
        """Returns a copy that has these `lines`."""
        layer = self.model_copy()
        layer.last_used = pack_numbers(used for used, _ in lines)
        mtimes = [mtime for _, mtime in lines]
        layer.mtimes = "" if set(mtimes) == {UNCHANGED} else pack_numbers(mtimes)
        return layer


class CellUse(BaseModel):
    """What one cell needs of a cache: all that was used in its last full build or since."""

    seen: datetime
    full_build: int = 0
    used_bytes: list[int] = []  # in each of its last builds

    def note_build(self, number: int, used_bytes: int) -> None:
        """Takes a build for a full one unless it used far less than usual, as when upstream skips most targets."""
        self.used_bytes = [*self.used_bytes, used_bytes][-_SIZES_KEPT:]
        if used_bytes >= _USUAL_SHARE * max(self.used_bytes):
            self.full_build = number


class Catalog(Versioned):
    """All that is known of one cache."""

    cache_id: str = ""
    image: str = ""
    builds: int = 0
    layers: list[Layer] = []
    dropped: list[str] = []  # ids of layers that another catalog may still list
    cells: dict[str, CellUse] = {}
    archives: list[str] = []  # whose files it has taken over; see archives.py

    def needed_since(self) -> int:
        """Returns the number of the oldest build whose files some cell still needs."""
        return min((cell.full_build for cell in self.cells.values()), default=0)


def merge(catalogs: Sequence[Catalog]) -> Catalog:
    """Joins catalogs of one cache. The order does not matter."""
    layers: dict[str, Layer] = {}
    dropped: set[str] = set()
    archives: set[str] = set()
    uses: list[tuple[str, CellUse]] = []
    for catalog in catalogs:
        dropped.update(catalog.dropped)
        archives.update(catalog.archives)
        uses += catalog.cells.items()
        for layer in catalog.layers:
            layers[layer.id] = _merge_layer(layer, layers.get(layer.id, layer))
    kept = [layer for layer in layers.values() if layer.id not in dropped]
    uses.sort(key=lambda pair: (pair[1].seen, pair[1].full_build))  # of each cell's, the last one counts
    newest = max(catalogs, key=lambda catalog: catalog.builds, default=Catalog())
    return Catalog(
        cache_id=newest.cache_id,
        image=newest.image,
        builds=newest.builds,
        layers=sorted(kept, key=lambda layer: (layer.build, layer.id)),
        dropped=sorted(dropped & layers.keys()),
        cells={cell: use for cell, use in uses if uses[-1][1].seen - use.seen < _CELL_EXPIRES},
        archives=sorted(archives),
    )


def _merge_layer(layer: Layer, other: Layer) -> Layer:
    """A deletion holds. Otherwise the build that used a file last decides."""
    if layer == other:
        return layer
    lines = []
    for pair in zip(layer.lines(), other.lines(), strict=True):
        is_deleted = min(pair)[0] == DELETED
        lines.append(min(pair) if is_deleted else max(pair))
    return layer.with_lines(lines)


def pack_numbers(numbers: Iterable[int]) -> str:
    """Returns the numbers as compressed text. They have few distinct values, so each takes a few bits."""
    return base64.b64encode(zlib.compress(" ".join(map(str, numbers)).encode(), 9)).decode()


def _unpack_numbers(text: str) -> list[int]:
    return list(map(int, zlib.decompress(base64.b64decode(text)).split()))


def write_index(files: Iterable[CacheFile], path: Path) -> None:
    """Writes a layer's index. It is a tar file because it is stored as a layer of an image too."""
    with io.BytesIO() as lines, tarfile.open(path, "w:gz", compresslevel=6) as archive:
        lines.writelines(b"%d %d %s %s\n" % (f.size, f.mtime, f.checksum.encode(), f.path) for f in files)
        member = tarfile.TarInfo("index")
        member.size = lines.tell()
        lines.seek(0)
        archive.addfile(member, lines)


def read_index(path: Path) -> Iterator[CacheFile]:
    """Yields the files that a layer's index lists, in its order."""
    with tarfile.open(path, "r|gz") as archive:
        for member in archive:
            for line in archive.extractfile(member) or ():
                size, mtime, checksum, name = line[:-1].split(b" ", 3)
                yield CacheFile(name, int(size), int(mtime), checksum.decode())


def new_folders(path: bytes, seen: set[bytes]) -> list[bytes]:
    """Returns the folders on the way to a path that are not in `seen`, outermost first, and adds them to it."""
    parent = path.rpartition(b"/")[0]
    if not parent or parent in seen:
        return []
    seen.add(parent)
    return [*new_folders(parent, seen), parent]
