"""Carries a build's cache mounts between the store and the builder. A failure here only costs time."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from nightly.config.model import Config
from nightly.engine import buildx
from nightly.engine.mounts import ARCHIVE, Mount
from nightly.plan.model import Build, cell_key
from nightly.store.caches import CACHE_ERRORS, pack
from nightly.store.record import CacheCounts
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support.failures import Warn
from nightly.support.files import write_atomic
from nightly.support.text import slug


class BuildCaches:
    """The cache mounts of one build on one builder."""

    def __init__(
        self, config: Config, store: Store, state: State, warn: Warn, build: Build, request: buildx.Request
    ) -> None:
        self._config, self._store, self._state, self._warn, self._build = config, store, state, warn, build
        self._builder, self._platform, self._contexts = request.builder, request.platform, request.contexts
        self._key, self._where = cell_key(build.first_cell), f"{build.name} in {build.first_cell}"
        # Mounts of one id would otherwise be shared by all cells, and by a pull request with the real nights.
        self.namespace = slug(store.scope, build.cache_name(self._platform), store.project)

    def _mounts(self) -> Iterator[tuple[Mount, str]]:
        for name, mount in self._build.mounts[self._platform].items():
            shell = self._contexts.get(mount.base, "")
            if shell.startswith("docker-image://"):
                prefix = slug(name, self._build.name, self._platform)
                yield Mount(self._builder, self._platform, self.namespace, name, mount.ownership, shell), prefix
            else:
                self._warn(f"the cache {name} of {self._build.name} cannot travel: its stage starts from no image")

    def _note(self, mount: Mount) -> Path:
        """Where this machine notes the stamp that it last left in the mount."""
        return self._state.folder / "warm" / slug(mount.builder.name, mount.namespace, mount.id)

    def _holds(self, mount: Mount, stamp: int, held: Collection[str] | None, folder: Path) -> bool:
        """Looking inside a mount takes a build, so the two cheaper answers come first."""
        if held is not None and f"{mount.namespace}/{mount.id}" not in held:
            return False
        noted = self._note(mount).read_text() if held and self._note(mount).exists() else ""
        return noted == str(stamp) or mount.stamp(folder) >= stamp

    def restore(self, held: Callable[[], Collection[str] | None]) -> Iterator[str]:
        """Fills each mount that is cold or stale, and yields what it did. `held` lists the builder's mounts."""
        caches = self._store.caches
        for mount, prefix in self._mounts():
            try:
                with self._state.scratch() as folder:
                    if not (archive := caches.find(prefix, self._key)):
                        yield f"cache {mount.id}: none is stored yet"
                    elif self._holds(mount, archive.stamp if archive.key == self._key else 1, held(), folder):
                        yield f"cache {mount.id}: the builder is warm"
                    else:
                        caches.download(archive, folder / ARCHIVE)
                        mount.restore(folder, archive.stamp)
                        yield f"cache {mount.id}: restored from {archive.name}"
            except (*CACHE_ERRORS, buildx.BuildFailed) as error:
                self._warn(f"could not restore the cache {mount.id} of {self._where}: {error}")

    def save(self) -> list[CacheCounts]:
        """Stores each mount, and gives ccache's counts."""
        caches, counts = self._store.caches, []
        for mount, prefix in self._mounts():
            try:
                with self._state.scratch() as folder:
                    archive = caches.new(prefix, self._key)
                    exported, counted = mount.export(folder, archive.stamp)
                    write_atomic(self._note(mount), str(archive.stamp))
                    counts += [CacheCounts(hits=counted[0], misses=counted[1])] if counted else []
                    pack([exported], folder / ARCHIVE, self._config.cache(mount.id).max_size, whole_folders=False)
                    caches.save(archive, folder / ARCHIVE)
            except (*CACHE_ERRORS, buildx.BuildFailed) as error:
                self._warn(f"could not save the cache {mount.id} of {self._where}: {error}")
        return counts
