"""Moves one stored cache into and out of one builder, for all the builds that share it there."""

import contextlib
import functools
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from nightly.cache import mounts
from nightly.cache.blobs import RegistryShelf
from nightly.cache.catalog import Blob, Layer, read_index
from nightly.cache.mounts import Listing, Mount, ccache_counts
from nightly.cache.stored import CACHE_ERRORS, CacheName, Caches, CacheTag
from nightly.cache.sync import CacheSync, Save, require_room
from nightly.engine import buildx
from nightly.engine.progress import is_refusal
from nightly.records.record import CacheCounts
from nightly.support import retry, stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.log import logger
from nightly.support.text import counted, size

R = TypeVar("R")

TRANSFER_ERRORS = (*CACHE_ERRORS, buildx.BuildFailed)
# For so many seconds after one build's last look at a mount, the next build need not look again.
_STILL_FRESH = 1.0
# BuildKit unpacks an image's layers one by one, and takes about 120 at most. So a large restore pulls several images.
_BYTES_PER_IMAGE, _MOST_IMAGES, _LAYERS_PER_IMAGE = 128 << 20, 8, 50
# What a larger transfer leaves on the builder is freed at once, and the rest when the run ends.
_LARGE = 300 << 20


@dataclass(frozen=True)
class CacheUser:
    """What one build brings to a cache."""

    mount: Mount
    cell: str
    traits: Sequence[str]
    archive: CacheName  # under which format 1 stored this cell's mount
    steps: int  # that mount the cache
    exclusive: bool  # its mount is `sharing=locked` or `private`


class SharedCache:
    """One cache on one builder. Builds use it in turns, and one turn's save may run on into the next."""

    def __init__(self, caches: Caches, sync: CacheSync, folder: Path, lend_tools: Callable[[], Path]):
        self._caches, self._sync, self._folder, self._lend_tools = caches, sync, folder, lend_tools
        self._user: CacheUser | None = None
        self._mount: Mount
        self._start: Listing | None = None  # the mount as the running turn found it
        self._last: Listing | None = None
        self._listed_since = self._looked_at = 0.0  # when the last listing began, and ended
        self._build = 0  # the running turn's number; its builds count as one
        self._running: list[CacheUser] = []
        self._taken = 0, 0  # of the turn's hits and misses, by its builds that have ended
        self._saves_asked = 0
        self._thinking = threading.RLock()  # held for the sync, and for the listings, which it must get in order
        self._beginning, self._saving = threading.Lock(), threading.Lock()

    def restore(self, user: CacheUser) -> str:
        """Starts a build: brings the mount up to what is stored, and says what that took."""
        with self._beginning:
            with self._thinking:
                if self._running:
                    self._running.append(user)
                    self._sync.note_cell(user.cell)
                    return _retrying(functools.partial(self._try_restore, user))
            return self._begin_turn(user)

    def _begin_turn(self, user: CacheUser) -> str:
        same = self._user and self._user.mount.namespace == user.mount.namespace
        if self._user and not same:
            self.save()  # the files reach this build's mount by way of the store
        with self._thinking:
            # Tools that have worked are on the builder already, which this build's base may not be.
            self._mount = replace(user.mount, tools=self._mount.tools) if self._last else user.mount
            self._user, self._start = user, None
            try:
                if not (same and time.monotonic() - self._looked_at < _STILL_FRESH):
                    self.look()
                return _retrying(functools.partial(self._try_restore, user))
            finally:
                self._start, self._build = self._last, self._sync.begin_build(user.cell)
                self._running, self._taken = [user], (0, 0)

    def look(self) -> None:
        """Lists the mount, with the base image's shell and tools if it has them, and else with this machine's."""
        with self._thinking:
            if not self._last and self._mount.tools.startswith("docker-image://"):
                with contextlib.suppress(buildx.BuildFailed):
                    self._list()
                    return
            if not self._last:
                self._mount = replace(self._mount, tools=str(self._lend_tools()))
            with retry.budget(0):
                _retrying(self._list)

    def end_build(self, user: CacheUser, ended_at: float, full: bool) -> CacheCounts | None:
        """Ends a build, which is `full` if it ran all its steps on the whole cache. Returns ccache's counts."""
        with self._thinking:
            start, builds = self._start, len(self._running)
            try:
                if self._listed_since < ended_at:
                    self.look()
            finally:
                if user in self._running:
                    self._running.remove(user)
                if not self._running:
                    self._start, self._build = None, 0
            if not (self._last and start):
                return None
            if start.mount_id != self._last.mount_id:
                raise NightlyError(
                    "BuildKit has dropped the mount, so only what was saved before is kept; "
                    "give the builder more room (see `gc` in its configuration)"
                )
            if full:
                self._sync.note_full_build(user.cell)
            if not (counts := ccache_counts(start.counters, self._last.counters)):
                return None
            # ccache has one set of counters, so each running build has an equal claim to what none has taken yet.
            hits, misses = (max(0, count - taken) // builds for count, taken in zip(counts, self._taken, strict=True))
            self._taken = self._taken[0] + hits, self._taken[1] + misses
            return CacheCounts(hits=hits, misses=misses)

    def save(self) -> str:
        """Stores what was new in the last listing, and says what that took."""
        self._saves_asked = mine = self._saves_asked + 1

        def attempt() -> str:
            with self._saving, retry.budget(0):  # the long waits are outside, where they hold no lock
                return self._try_save() if mine == self._saves_asked else "will be saved with the next build's files"

        return _retrying(attempt)

    def close(self) -> None:
        """Lets go of the scratch files."""
        self._sync.close()

    def _list(self) -> None:
        began = time.monotonic()
        with self._scratch() as folder:
            self._take(self._mount.list(folder))
        self._listed_since = began

    def _take(self, listing: Listing) -> None:
        if self._last and self._last.mount_id != listing.mount_id:
            self._sync.note_new_folder()
        self._sync.ledger.observe(listing.files(), self._build, self._start.clock if self._start else float("inf"))
        self._last, self._looked_at = listing, time.monotonic()

    def _try_restore(self, user: CacheUser) -> str:
        if archive := self._sync.start(user.traits, user.archive):
            self._restore_archive(archive)
        restored = f"restored from {archive.name}" if archive else ""
        while layers := self._sync.ledger.layers_to_restore():
            try:
                self._restore_layers(layers)
            except (buildx.BuildFailed, NightlyError) as error:
                if not (damaged := self._damaged(layers, error)):
                    raise
                logger.warning(f"could not restore the cache {user.mount.id} in full, as a layer is damaged: {error}")
                self._sync.note_damaged(damaged)
                continue
            total = sum(layer.content.size for layer in layers)
            self._tidy_after(total)
            return f"restored {size(total)} in {counted(len(layers), 'layer')}"
        return restored or ("none is stored yet" if self._sync.is_empty else "the builder is warm")

    def _restore_archive(self, archive: CacheTag) -> None:
        with self._scratch() as folder:
            (path := folder / "archive" / "cache.tar.gz").parent.mkdir()
            try:
                self._caches.download(archive, path)
                self._take(self._mount.restore_archive(folder, path))
            except (TransientError, OSError):
                raise
            except (buildx.BuildFailed, NightlyError) as error:
                logger.warning(f"could not restore the cache {self._mount.id} from {archive.name}: {error}")
                return
        self._sync.note_archive(archive)

    def _restore_layers(self, layers: Sequence[Layer]) -> None:
        ledger, shelf = self._sync.ledger, self._caches.shelf
        with self._scratch() as folder, contextlib.ExitStack() as images:
            if isinstance(shelf, RegistryShelf):
                groups = _groups(layers)
                names = stop.in_parallel(
                    images.enter_context, [shelf.image_of(g, self._mount.platform) for g in groups]
                )
                sources = {
                    f"docker-image://{name}": [layer.id for layer in group]
                    for name, group in zip(names, groups, strict=True)
                }
            else:
                (folder / "layers").mkdir()
                for layer in layers:
                    shelf.fetch(layer.content, folder / "layers" / mounts.layer_file(layer.id))
                sources = {str(folder / "layers"): [layer.id for layer in layers]}
            skipped = {layer.id: ledger.not_to_restore(layer, self._sync.index(layer)) for layer in layers}
            before = self._last
            self._take(after := self._mount.restore(folder, sources, skipped))
        if not before or before.mount_id != after.mount_id:
            raise TransientError("BuildKit dropped the mount while it was being restored")
        for layer in layers:
            ledger.note_restored(layer)

    def _damaged(self, layers: Sequence[Layer], error: Exception) -> list[Layer]:
        """Returns the layers that the error proves to be corrupt or gone. A slow or full machine proves nothing."""
        said = f"{error} {error.diagnosis.excerpt}" if isinstance(error, buildx.BuildFailed) else str(error)
        if any(words in said for words in ("unexpected commit digest", "unexpected commit size", "is damaged")):
            return [layer for layer in layers if layer.content.digest.removeprefix("sha256:") in said]
        return self._sync.lost_layers() if "not found" in said or "BLOB_UNKNOWN" in said else []

    def _try_save(self) -> str:
        with self._scratch() as folder:
            with self._thinking:
                if not (self._last and (save := self._sync.plan_save(folder))):
                    return "nothing to save"
                mount, mount_id = self._mount, self._last.mount_id
            with self._stored_content(mount, mount_id, save, folder) as contents:
                try:
                    self._sync.commit(save, contents)
                except TransientError as error:
                    with self._thinking:
                        if "BLOB_UNKNOWN" in str(error):
                            self._sync.note_damaged(self._sync.lost_layers())
                    raise
        self._tidy_after(total := sum(blob.size for blob in contents))
        return f"saved {size(total)} in {counted(len(contents), 'layer')}" if contents else "nothing new to save"

    @contextlib.contextmanager
    def _stored_content(self, mount: Mount, mount_id: str, save: Save, folder: Path) -> Iterator[list[Blob]]:
        """Packs and stores the new layers. In a registry, a tag holds on to them until the block ends."""
        shelf = self._caches.shelf
        paths = {new.id: (file.path for file in read_index(new.index)) for new in save.new_layers}
        if not paths:
            yield []
        elif isinstance(shelf, RegistryShelf):
            tag = self._caches.upload_tag(self._sync.name)
            name = f"{shelf.repository.name}:{tag}"
            # ccache has compressed its files already, and zstd passes over such bytes fastest.
            form = "store=false,oci-mediatypes=true,compression=zstd,compression-level=1"
            try:
                mount.pack(folder, mount_id, paths, f"{buildx.push_output(mount.builder, name)},{form}")
            finally:
                buildx.forget_pushed(mount.builder, name)
            digest, blobs = shelf.pushed_layers(tag, list(paths))
            try:
                yield blobs
            finally:
                shelf.discard(digest)
        else:
            require_room(folder, sum(new.file_bytes for new in save.new_layers))
            mount.pack(folder, mount_id, paths, buildx.options(type="local", dest=str(folder / "layers")))
            yield [shelf.put(folder / "layers" / mounts.layer_file(layer_id)) for layer_id in paths]

    def _tidy_after(self, moved_bytes: int) -> None:
        if moved_bytes > _LARGE:
            stop.spawn(functools.partial(mounts.remove_leftovers, self._mount.builder, self._caches.repository))

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True) as name:
            yield Path(name)


def _retrying(transfer: Callable[[], R]) -> R:
    """Repeats a transfer while it fails for a reason that may pass, in nightly's own requests or the builder's."""
    refusals = 0

    def attempt() -> R:
        nonlocal refusals
        try:
            return transfer()
        except buildx.BuildFailed as error:
            # With no step to name, it is the builder that does not answer, and nobody waits long for that.
            refusals += is_refusal(str(error)) or not error.diagnosis.step
            if error.diagnosis.cause in ("network", "login") and refusals < retry.ATTEMPTS:
                raise TransientError(str(error)) from None
            raise

    return retry.retrying(attempt)


def _groups(layers: Sequence[Layer]) -> list[Sequence[Layer]]:
    by_size = min(_MOST_IMAGES, 1 + sum(layer.content.size for layer in layers) // _BYTES_PER_IMAGE)
    count = min(len(layers), max(by_size, 1 + len(layers) // _LAYERS_PER_IMAGE))
    return [layers[start::count] for start in range(count)]
