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
from typing import Self

from pydantic import BaseModel, Field

from nightly.cache.files import CacheFile
from nightly.config.lock import Versioned

DELETED = -1
# A cell that has not been built for this long no longer keeps its files alive.
_CELL_EXPIRES = timedelta(days=14)
_SIZES_KEPT = 7
_USUAL_SHARE = 0.7


class Blob(BaseModel):
    """Stored bytes, as an image's manifest and configuration name them."""

    media_type: str
    digest: str = Field(pattern="^sha256:[0-9a-f]{64}$")
    size: int
    diff_id: str


class Layer(BaseModel):
    """A tar file of some of a cache's files, and the index that lists them. Only `last_used` ever changes."""

    id: str = Field(pattern="^[0-9a-f]{16}$")
    build: int  # of two layers with the same path, the later one counts
    file_bytes: int
    content: Blob
    index: Blob
    last_used: str  # for each line of the index, the number of a build or DELETED; see `pack_numbers`


class CellUse(BaseModel):
    """What one cell needs of a cache: all that was used in its last full build or since."""

    seen: datetime
    full_build: int = 0
    used_bytes: list[int] = []  # in each of its last builds

    def after_build(self, number: int, used_bytes: int) -> Self:
        """Takes a build for a full one unless it used far less than usual, as when upstream skips most targets."""
        sizes = [*self.used_bytes, used_bytes][-_SIZES_KEPT:]
        full = used_bytes >= _USUAL_SHARE * max(sizes)
        return self.model_copy(update={"full_build": number if full else self.full_build, "used_bytes": sizes})


class Catalog(Versioned):
    """All that is known of one cache."""

    cache_id: str = ""
    image: str = ""
    builds: int = 0
    layers: list[Layer] = []
    dropped: list[str] = []  # ids of layers that another catalog may still list
    cells: dict[str, CellUse] = {}
    archives: list[str] = []  # those of format 1 whose files it has taken over
    traits: list[str] = []  # of the builds that fill it, by which a new cache finds the most similar one

    def needed_since(self) -> int:
        """Returns the number of the oldest build whose files some cell still needs."""
        return min((cell.full_build for cell in self.cells.values()), default=0)


def merge(catalogs: Sequence[Catalog]) -> Catalog:
    """Joins catalogs of one cache. The order does not matter."""
    dropped = {name for catalog in catalogs for name in catalog.dropped}
    layers: dict[str, Layer] = {}
    for layer in (layer for catalog in catalogs for layer in catalog.layers):
        if (other := layers.get(layer.id)) and other.last_used != layer.last_used:
            pairs = zip(unpack_numbers(other.last_used), unpack_numbers(layer.last_used), strict=True)
            last_used = pack_numbers(DELETED if DELETED in pair else max(pair) for pair in pairs)
            layer = layer.model_copy(update={"last_used": last_used})
        layers[layer.id] = layer
    uses = sorted((use for catalog in catalogs for use in catalog.cells.items()), key=_age)
    newest = max(catalogs, key=lambda catalog: catalog.builds, default=Catalog())
    return Catalog(
        cache_id=newest.cache_id,
        image=newest.image,
        builds=newest.builds,
        layers=sorted((layer for layer in layers.values() if layer.id not in dropped), key=lambda x: (x.build, x.id)),
        dropped=sorted(dropped & layers.keys()),
        cells={cell: use for cell, use in uses if uses[-1][1].seen - use.seen < _CELL_EXPIRES},
        archives=sorted({name for catalog in catalogs for name in catalog.archives}),
        traits=newest.traits,
    )


def _age(use: tuple[str, CellUse]) -> tuple[datetime, int]:
    return use[1].seen, use[1].full_build


def pack_numbers(numbers: Iterable[int]) -> str:
    """Returns the numbers as compressed text. They have few distinct values, so each takes a few bits."""
    return base64.b64encode(zlib.compress(" ".join(map(str, numbers)).encode(), 9)).decode()


def unpack_numbers(text: str) -> list[int]:
    """Undoes `pack_numbers`."""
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
