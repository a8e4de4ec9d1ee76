"""Moves one stored cache into and out of its mount on one builder."""

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from nightly.cache import archives, mounts
from nightly.cache.blobs import RegistryBlobs
from nightly.cache.catalog import Blob, Layer, read_index
from nightly.cache.mounts import Listing, Mount, ccache_counts
from nightly.cache.stored import CACHE_ERRORS
from nightly.cache.sync import CacheSync, Save, require_room
from nightly.engine import buildx
from nightly.engine.progress import is_refusal
from nightly.records.record import CacheCounts
from nightly.registry.repository import BlobUnknown
from nightly.support import retry, stop
from nightly.support.errors import NightlyError, TransientError, only_warning
from nightly.support.text import counted, size

R = TypeVar("R")

# To mount an image, the paths of all its layers on the builder must fit in 4,096 bytes.
_LAYERS_PER_IMAGE = 16
# What a larger transfer leaves on the builder is freed at once, and the rest when the run ends.
_LARGE = 300 << 20


class LacksTools(NightlyError):
    """The image in which a mount would be copied has no shell, or lacks a common tool."""


class Transfer:
    """One cache on one builder. Builds use it one after another, and one's save may run on beside the next."""

    def __init__(self, sync: CacheSync, folder: Path) -> None:
        self._sync, self._blobs, self._scratch_root = sync, sync.caches.blobs, folder
        self._mount: Mount  # of the last build that began
        self._cell = ""
        self._build = 0  # the number of the running build, if there is one
        self._start: Listing | None = None  # the mount as the running build found it
        self._last: Listing | None = None
        self._saves_asked = 0
        self._sync_lock = threading.RLock()  # the sync takes one thread at a time, and listings in their order
        self._save_lock = threading.Lock()

    def restore(self, mount: Mount, cell: str) -> str:
        """Starts a build: brings the mount up to what is stored, and says what that took."""
        if self._last and self._mount.namespace != mount.namespace:
            # The files reach this build's mount by way of the store.
            with only_warning(f"hand the cache {mount.id} on to {cell}", CACHE_ERRORS):
                self.save()
        with self._sync_lock:
            self._mount, self._cell = mount, cell
            try:
                self._list_with_tools_check()
                return _retrying(self._try_restore)
            finally:
                self._start = self._last
                self._build = self._sync.begin_build(cell)

    def list_mount(self) -> None:
        """Lists the mount. A save stores what is new in the last listing."""

        def attempt() -> None:
            with self._scratch() as folder:
                self._take(self._mount.list(folder))

        with self._sync_lock, retry.quick_tries():
            _retrying(attempt)

    def restore_if_dropped(self) -> str | None:
        """Lists the mount during a build, and fills it again if BuildKit's garbage collection has taken it."""
        with self._sync_lock:
            self.list_mount()
            listed = self._last
            if not (self._start and listed) or self._start.mount_id == listed.mount_id:
                return None
            said = _retrying(self._try_restore)
            self._start = listed
            return f"BuildKit had dropped the mount; {said}"

    def end_build(self, *, full: bool) -> CacheCounts | None:
        """Ends a build, which is `full` if it ran all its steps on the whole cache. Returns ccache's counts."""
        with self._sync_lock:
            start = self._start
            try:
                self.list_mount()
            finally:
                self._start, self._build = None, 0
            if not (self._last and start):
                return None
            if start.mount_id != self._last.mount_id:
                raise NightlyError(
                    "BuildKit has dropped the mount, so only what was saved before is kept; "
                    "give the builder more room (see `gc` in its configuration)"
                )
            if full:
                self._sync.note_full_build(self._cell)
            return ccache_counts(start.counters, self._last.counters)

    def save(self) -> str:
        """Stores what was new in the last listing, and says what that took."""
        self._saves_asked += 1
        mine = self._saves_asked

        def attempt() -> str:
            with self._save_lock, retry.quick_tries():  # the long waits are outside, where they hold no lock
                if mine != self._saves_asked:
                    return "will be saved with the next build's files"
                return self._try_save()

        return _retrying(attempt)

    def close(self) -> None:
        """Lets go of the scratch files."""
        self._sync.close()

    def _list_with_tools_check(self) -> None:
        try:
            if self._mount.tools:
                return self.list_mount()
            problem = "it has no files"
        except buildx.BuildFailed as error:
            if error.diagnosis.cause != "step":
                raise
            problem = str(error)
        raise LacksTools(
            f"its stage starts from {self._mount.written.base}, which needs sh, find, xargs, grep, tar and coreutils, "
            f"or BusyBox ({problem}); use a base that has them, or take {self._mount.id} out of `caches`"
        )

    def _take(self, listing: Listing) -> None:
        if not self._last or self._last.mount_id != listing.mount_id:
            self._sync.note_new_folder(listing.mount_id)
        self._sync.index.observe(listing.files(), self._build, self._start.clock if self._start else float("inf"))
        self._last = listing

    def _try_restore(self) -> str:
        self._sync.start()
        archive_name = archives.name_for_build(self._sync.spec, self._cell)
        archive = archives.take_over(self._sync, archive_name, self._scratch_root, self._unpack_archive)
        layers = self._sync.restore_layers(self._restore_layers)
        if times := self._sync.index.times_to_restore():
            with self._scratch() as folder:
                self._take(self._mount.set_times(folder, times))
        if layers:
            total = sum(layer.content.size for layer in layers)
            self._tidy_after(total)
            return f"restored {size(total)} in {counted(len(layers), 'layer')}"
        if archive:
            return f"restored from {archive}"
        return "the builder is warm" if self._sync.layers() else "none is stored yet"

    def _unpack_archive(self, archive: Path) -> None:
        with self._scratch() as folder:
            source = tempfile.mkdtemp(dir=folder)
            archives.write_as_layer(archive, Path(source, mounts.layer_file("archive")))
            self._take(self._mount.restore(folder, source, {"archive": ()}))

    def _restore_layers(self, layers: Sequence[Layer]) -> None:
        for start in range(0, len(layers), _LAYERS_PER_IMAGE):
            self._restore_as_one_image(layers[start : start + _LAYERS_PER_IMAGE])

    def _restore_as_one_image(self, layers: Sequence[Layer]) -> None:
        index, before = self._sync.index, self._last
        with self._scratch() as folder, contextlib.ExitStack() as images:
            if isinstance(self._blobs, RegistryBlobs):
                image = images.enter_context(self._blobs.image_of(layers, self._mount.request.platform))
                source = f"docker-image://{image}"
            else:
                source = tempfile.mkdtemp(dir=folder)
                for layer in layers:
                    self._blobs.fetch(layer.content, Path(source, mounts.layer_file(layer.id)))
            after = self._mount.restore(folder, source, {one.id: self._sync.not_to_restore(one) for one in layers})
            self._take(after)
        if not before or before.mount_id != after.mount_id:
            raise TransientError("BuildKit dropped the mount while it was being restored")
        for layer in layers:
            index.note_restored(layer)

    def _try_save(self) -> str:
        with self._scratch() as folder:
            with self._sync_lock:
                save = self._sync.plan_save(folder) if self._last else None
                mount = self._mount
            if not save:
                return "nothing to save"
            with self._uploaded(mount, save, folder) as contents:
                try:
                    self._sync.commit(save, contents)
                except BlobUnknown:
                    with self._sync_lock:
                        self._sync.drop_layers_unless(self._blobs.has, self._sync.layers())
                    raise
        total = sum(blob.size for blob in contents)
        self._tidy_after(total)
        return f"saved {size(total)} in {counted(len(contents), 'layer')}" if contents else "nothing new to save"

    @contextlib.contextmanager
    def _uploaded(self, mount: Mount, save: Save, folder: Path) -> Iterator[list[Blob]]:
        """Packs and stores the new layers. In a registry, a tag holds on to them until the block ends."""
        paths = {new.id: (file.path for file in read_index(new.index)) for new in save.new_layers}
        builder = mount.request.builder
        if not paths:
            yield []
        elif isinstance(self._blobs, RegistryBlobs):
            tag = self._sync.caches.upload_tag(self._sync.spec.name)
            name = f"{self._blobs.repository.name}:{tag}"
            # ccache has compressed its files already, and zstd passes over such bytes fastest.
            form = "store=false,oci-mediatypes=true,compression=zstd,compression-level=1"
            try:
                mount.pack(folder, save.folder_id, paths, f"{buildx.push_output(builder, name)},{form}")
            finally:
                buildx.forget_pushed(builder, name)
            digest, blobs = self._blobs.pushed_layers(tag, list(paths))
            try:
                yield blobs
            finally:
                self._blobs.repository.discard(digest)
        else:
            require_room(folder, sum(new.file_bytes for new in save.new_layers))
            mount.pack(folder, save.folder_id, paths, buildx.options(type="local", dest=str(folder / "layers")))
            yield [self._blobs.put(folder / "layers" / mounts.layer_file(layer_id)) for layer_id in paths]

    def _tidy_after(self, moved_bytes: int) -> None:
        if moved_bytes > _LARGE:
            stop.spawn(lambda: mounts.remove_leftovers(self._mount.request.builder, self._sync.caches.repository))

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch_root, ignore_cleanup_errors=True) as name:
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
            if is_refusal(str(error)) or not error.diagnosis.step:
                refusals += 1
            if error.diagnosis.cause in ("network", "login") and refusals < retry.ATTEMPTS:
                raise TransientError(str(error)) from None
            raise

    return retry.retrying(attempt)
