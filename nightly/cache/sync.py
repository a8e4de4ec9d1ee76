"""Keeps a stored cache in step with its folder, which is a builder's cache mount or a check's tar file."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightly.cache.catalog import Blob, CacheFile, Catalog, CellUse, Layer, merge, read_index
from nightly.cache.index import CacheIndex, NewLayer
from nightly.cache.stored import CacheName, CacheSpec, StoredCaches
from nightly.records.kinds import in_scope
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError, Unreadable, logger
from nightly.support.files import replacing
from nightly.support.state import State
from nightly.support.text import size

# A cache never takes the last of the state folder's disk, which logs and records need.
_RESERVE = 200 << 20


def require_room(folder: Path, needed: int) -> None:
    """Raises an error unless the folder's disk has room for this many bytes, and some to spare."""
    free = shutil.disk_usage(folder).free
    if needed and free < needed + min(needed, _RESERVE):
        raise NightlyError(f"it needs {size(needed)} in {folder}, where only {size(free)} are free")


def index_folder(state: State, scope: str, name: CacheName) -> Path:
    """Returns where this machine keeps its copies of a cache's indexes."""
    return state.cache_indexes / in_scope(scope, ".".join(name))


@dataclass(frozen=True)
class Save:
    """A save that has been worked out: the next catalog, less the layers that must be packed first."""

    catalog: Catalog
    new_layers: list[NewLayer]
    folder_id: str
    listing: int  # the number of the listing from which it was worked out


class CacheSync:
    """Decides what moves between a folder and a stored cache. The caller lists the folder and moves the bytes.

    One thread at a time may use it, but `commit` may run beside the other methods.
    """

    def __init__(self, caches: StoredCaches, spec: CacheSpec, state: State, scratch: Path) -> None:
        self.caches, self.spec = caches, spec
        self.index = CacheIndex(scratch / "index")
        # Copies of the layers' indexes stay here, so that each is downloaded once.
        self._indexes = index_folder(state, caches.scope, spec.name)
        self._catalog = Catalog()
        self._seed: Catalog | None = None
        self._folder_id = ""
        self._damaged: set[str] = set()
        self._cells: dict[str, CellUse] = {}
        self._imported: set[str] = set()
        self._build = 0
        self._layer_ids: set[str] = set()  # of the catalog that was last read or written

    @property
    def is_new(self) -> bool:
        """Whether no build has used the cache yet."""
        return not (self._catalog.builds or self._build)

    def layers(self) -> list[Layer]:
        """Returns the layers that were stored at the last reading, less the damaged ones."""
        return [layer for layer in self._catalog.layers if layer.id not in self._damaged]

    def start(self) -> None:
        """Reads what is stored. A cache that is not stored yet starts with the layers of the image's newest one."""
        self._refresh()
        sibling = self.caches.newest_sibling(self.spec.name) if self.is_new else None
        if sibling:
            self._seed = Catalog(builds=sibling.builds, layers=sibling.layers)
            self._refresh()

    def not_to_restore(self, layer: Layer) -> Iterator[bytes]:
        """Yields the paths in a layer that were deleted or replaced since, or that the folder has already."""
        return self.index.not_to_restore(layer, self.files_of(layer))

    def files_of(self, layer: Layer) -> Iterator[CacheFile]:
        """Yields a layer's files."""
        return read_index(self._indexes / layer.id)

    def has_imported(self, source: str) -> bool:
        """Says whether `note_imported` was ever told of this source."""
        return source in self._imported or source in self._catalog.archives

    def note_imported(self, source: str) -> None:
        """Notes that the folder has been given files from elsewhere, all of which the next save is to store."""
        self._imported.add(source)

    def note_new_folder(self, folder_id: str) -> None:
        """Notes that another folder has taken the place of the one that was listed. Nothing counts as deleted."""
        self.index.forget_folder()
        self._folder_id = folder_id
        self._imported.clear()

    def restore_layers(self, unpack: Callable[[Sequence[Layer]], None]) -> list[Layer]:
        """Hands `unpack` the layers that the folder lacks, less any that prove damaged, and returns them."""
        while layers := self.index.layers_to_restore():
            try:
                unpack(layers)
                break
            except NightlyError as error:
                # A message does not tell a damaged blob from a bad connection, but reading the blobs does.
                if not self.drop_layers_unless(self.caches.blobs.is_whole, layers):
                    raise
                logger.warning(
                    f"could not restore the cache {self.spec.cache_id} in full, as a layer is damaged: {error}"
                )
        return layers

    def drop_layers_unless(self, is_sound: Callable[[Blob], bool], layers: Sequence[Layer]) -> list[Layer]:
        """Gives up those of the layers that have an unsound blob. What the folder has of them is stored again."""
        verdicts = stop.in_parallel(lambda layer: is_sound(layer.content) and is_sound(layer.index), layers)
        damaged = [layer for layer, sound in zip(layers, verdicts, strict=True) if not sound]
        self._damaged.update(layer.id for layer in damaged)
        self.index.load(self.layers(), self.files_of, self._folder_id)
        return damaged

    def begin_build(self, cell: str) -> int:
        """Returns the number of the build that the cell starts now."""
        self._build = max(self._build, self._catalog.builds) + 1
        self._seen_now(cell)
        return self._build

    def note_full_build(self, cell: str) -> None:
        """Notes that the cell's build has run every step that uses the cache, so what it left alone is unused."""
        if used_bytes := self.index.used_bytes(self._build):
            # With a later time, this replaces what the saves during the build have stored of the cell.
            self._seen_now(cell).note_build(self._build, used_bytes)

    def _seen_now(self, cell: str) -> CellUse:
        known = self._cells.get(cell) or self._catalog.cells.get(cell) or CellUse(seen=now())
        use = known.model_copy()  # a save that is under way may hold the known one
        use.seen = now()
        self._cells[cell] = use
        return use

    def plan_save(self, scratch: Path) -> Save | None:
        """Works out a save from the folder's last listing. Returns None if it would change nothing."""
        self._refresh()
        old = self._catalog
        news = Catalog(
            cache_id=self.spec.cache_id,
            image=self.spec.image,
            builds=max(self._build, old.builds),
            cells=self._cells,
            archives=sorted(self._imported),
        )
        catalog = merge([news, old])
        imported = catalog.archives != old.archives
        kept, new = self.index.changes(self.spec.max_size, catalog.needed_since(), scratch, also_unused=imported)
        if not (new or old.layers or imported):
            return None
        dropped = {layer.id for layer in old.layers} - {layer.id for layer in kept}
        catalog.layers = kept
        catalog.dropped = sorted({*old.dropped, *dropped})
        return Save(catalog, new, self._folder_id, self.index.listing)

    def commit(self, save: Save, contents: Sequence[Blob]) -> None:
        """Stores the catalog, given the stored content of each new layer."""
        # Above every stored layer's, so that the files of these count.
        build = max((layer.build for layer in save.catalog.layers), default=0) + 1

        def store_index(pair: tuple[NewLayer, Blob]) -> Layer:
            new, content = pair
            with replacing(self._indexes / new.id) as copy:
                shutil.copyfile(new.index, copy)
            return Layer(
                id=new.id,
                build=build,
                file_bytes=new.file_bytes,
                content=content,
                index=self.caches.blobs.put(new.index),
                packed_from=save.folder_id,
                last_used=new.last_used,
            )

        save.catalog.layers += stop.in_parallel(store_index, zip(save.new_layers, contents, strict=True))
        self.caches.write(self.spec.name, save.catalog)
        self._layer_ids = {layer.id for layer in save.catalog.layers}
        self.index.saved_listing = save.listing

    def close(self) -> None:
        """Removes the copies of indexes whose layers have left the cache."""
        self.index.close()
        if self._layer_ids:
            for copy in self._indexes.glob("*"):
                if copy.name not in self._layer_ids:
                    copy.unlink()

    def _refresh(self) -> None:
        catalogs = [stored.catalog for stored in self.caches.read(self.spec.name)]
        if self._seed and not catalogs:
            catalogs = [self._seed]
        self._catalog = merge(catalogs)
        self._layer_ids = {layer.id for layer in self._catalog.layers}
        self._indexes.mkdir(parents=True, exist_ok=True)
        stop.in_parallel(self._fetch_index, self.layers())
        self.index.load(self.layers(), self.files_of, self._folder_id)

    def _fetch_index(self, layer: Layer) -> None:
        copy, part = self._indexes / layer.id, self._indexes / uuid.uuid4().hex
        if copy.exists():
            return
        try:
            self.caches.blobs.fetch(layer.index, part)
            part.replace(copy)
        except Unreadable as error:
            logger.warning(f"could not restore a layer of the cache {self.spec.name.prefix}: {error}")
            self._damaged.add(layer.id)
