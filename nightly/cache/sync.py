"""Keeps a folder and a stored cache in step during one run, wherever the folder is."""

import shutil
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightly.cache.catalog import Blob, Catalog, CellUse, Layer, merge, read_index
from nightly.cache.files import CacheFile
from nightly.cache.index import Ledger, NewLayer
from nightly.cache.stored import CacheName, Caches, CacheSpec, CacheTag
from nightly.records.kinds import in_scope
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import LoginRefused, NightlyError, TransientError
from nightly.support.files import replacing
from nightly.support.log import logger
from nightly.support.text import size

# A cache never takes the last of the state folder's disk, which logs and records need.
_RESERVE = 200 << 20


def require_room(folder: Path, needed: int) -> None:
    """Raises an error unless the folder's disk has room for this many bytes, and some to spare."""
    free = shutil.disk_usage(folder).free
    if needed and free < needed + min(needed, _RESERVE):
        raise NightlyError(f"it needs {size(needed)} in {folder}, where only {size(free)} are free")


@dataclass(frozen=True)
class Save:
    """A save that has been worked out: the next catalog, less the layers that must be packed first."""

    catalog: Catalog
    new_layers: list[NewLayer]


class CacheSync:
    """Decides what moves between a folder and a stored cache. The caller lists the folder and moves the bytes.

    One thread at a time may use it, but `commit` may run beside the other methods.
    """

    def __init__(self, caches: Caches, spec: CacheSpec, state_folder: Path, scratch: Path) -> None:
        self.name, self.ledger = spec.name, Ledger(scratch / "ledger")
        self._caches, self._spec = caches, spec
        # Copies of the layers' indexes stay here, so that each is downloaded once.
        self._indexes = state_folder / "cache-indexes" / in_scope(caches.scope, ".".join(self.name))
        self._catalog = Catalog()
        self._seed: Catalog | None = None
        self._damaged: set[str] = set()
        self._cells: dict[str, CellUse] = {}
        self._archives: set[str] = set()
        self._traits: list[str] = []
        self._build = 0
        self._layer_ids: set[str] = set()  # of the catalog that was last read or written

    @property
    def is_empty(self) -> bool:
        """Whether no layer was stored at the last reading."""
        return not self._layers()

    def refresh(self) -> None:
        """Reads what is stored now."""
        stored = [stored.catalog for stored in self._caches.read(self.name)]
        self._catalog = merge(stored or ([self._seed] if self._seed else []))
        self._layer_ids = {layer.id for layer in self._catalog.layers}
        self._indexes.mkdir(parents=True, exist_ok=True)
        stop.in_parallel(self._fetch_index, self._layers())
        self.ledger.load(self._layers(), self.index)

    def start(self, traits: Sequence[str], archive_name: CacheName) -> CacheTag | None:
        """Reads what is stored, and returns an archive of format 1 that should be unpacked first, if there is one.

        A cache that is not stored yet starts with the layers of the most similar one.
        """
        self._traits = list(traits)
        archive = self._caches.archive(archive_name)
        self.refresh()
        is_new = not (self._catalog.builds or self._build)
        is_own = archive and archive.cache == archive_name
        if is_new and not is_own and (similar := self._caches.most_similar(self.name, traits)):
            self._seed = Catalog(builds=similar.builds, layers=similar.layers)
            self.refresh()
            return None
        taken_over = {*self._archives, *self._catalog.archives}
        return archive if archive and archive.name not in taken_over and (is_own or is_new) else None

    def note_archive(self, archive: CacheTag) -> None:
        """Notes that the folder now has the archive's files, all of which the next save is to store."""
        self._archives.add(archive.name)

    def note_new_folder(self) -> None:
        """Notes that an empty folder has taken the place of the one that was listed. Nothing counts as deleted."""
        self.ledger.forget_folder()
        self._archives.clear()

    def note_damaged(self, layers: Collection[Layer]) -> None:
        """Gives up layers that cannot be read any more. What the folder has of their files is stored again."""
        self._damaged |= {layer.id for layer in layers}
        self.ledger.load(self._layers(), self.index)

    def lost_layers(self) -> list[Layer]:
        """Returns the layers whose bytes the store no longer has."""
        layers = self._layers()
        there = stop.in_parallel(lambda layer: all(map(self._caches.shelf.has, (layer.content, layer.index))), layers)
        return [layer for layer, is_there in zip(layers, there, strict=True) if not is_there]

    def index(self, layer: Layer) -> Iterator[CacheFile]:
        """Yields a layer's files."""
        return read_index(self._indexes / layer.id)

    def begin_build(self, cell: str) -> int:
        """Returns the number of the build that the cell starts now."""
        self._build = max(self._build, self._catalog.builds) + 1
        self.note_cell(cell)
        return self._build

    def note_cell(self, cell: str) -> None:
        """Notes that the cell takes part in the running build."""
        known = self._cells.get(cell) or self._catalog.cells.get(cell) or CellUse(seen=now())
        self._cells[cell] = known.model_copy(update={"seen": now()})

    def note_full_build(self, cell: str) -> None:
        """Notes that the cell's build has run every step that uses the cache, so what it left alone is unused."""
        if used_bytes := self.ledger.used_bytes(self._build):
            # With a later time, this replaces what the saves during the build have stored of the cell.
            self.note_cell(cell)
            self._cells[cell] = self._cells[cell].after_build(self._build, used_bytes)

    def plan_save(self, scratch: Path) -> Save | None:
        """Works out a save from the folder's last listing. Returns None if it would change nothing."""
        self.refresh()
        old = self._catalog
        tonight = Catalog(
            cache_id=self._spec.cache_id,
            image=self._spec.image,
            builds=max(self._build, old.builds),
            cells=self._cells,
            archives=sorted(self._archives),
            traits=self._traits,
        )
        known = merge([tonight, old])
        changes = self.ledger.changes(
            self._spec.max_size, known.needed_since(), known.archives != old.archives, scratch
        )
        dropped = {layer.id for layer in old.layers} - {layer.id for layer in changes.kept}
        if not (changes.new or old.layers or known.archives != old.archives):
            return None
        update = {"layers": changes.kept, "dropped": sorted({*old.dropped, *dropped})}
        return Save(known.model_copy(update=update), changes.new)

    def commit(self, save: Save, contents: Sequence[Blob]) -> None:
        """Stores the catalog, given the stored content of each new layer."""
        # Above every stored layer's, so that the files of these count.
        build = max((layer.build for layer in save.catalog.layers), default=0) + 1

        def finished(pair: tuple[NewLayer, Blob]) -> Layer:
            new, content = pair
            with replacing(self._indexes / new.id) as copy:
                shutil.copyfile(new.index, copy)
            index = self._caches.shelf.put(new.index)
            return Layer(
                id=new.id, build=build, file_bytes=new.file_bytes, content=content, index=index, last_used=new.last_used
            )

        layers = [*save.catalog.layers, *stop.in_parallel(finished, zip(save.new_layers, contents, strict=True))]
        self._caches.write(self.name, save.catalog.model_copy(update={"layers": layers}))
        self._layer_ids = {layer.id for layer in layers}

    def close(self) -> None:
        """Removes the copies of indexes whose layers have left the cache."""
        self.ledger.close()
        for copy in self._indexes.glob("*") if self._layer_ids else ():
            if copy.name not in self._layer_ids:
                copy.unlink()

    def _layers(self) -> list[Layer]:
        return [layer for layer in self._catalog.layers if layer.id not in self._damaged]

    def _fetch_index(self, layer: Layer) -> None:
        copy, part = self._indexes / layer.id, self._indexes / uuid.uuid4().hex
        if copy.exists():
            return
        try:
            self._caches.shelf.fetch(layer.index, part)
            part.replace(copy)
        except (TransientError, LoginRefused):
            raise
        except NightlyError as error:
            logger.warning(f"could not restore a layer of the cache {self.name.prefix}: {error}")
            self._damaged.add(layer.id)
