"""Carries a build's cache mounts between the store and the builder. A failure here only costs time."""

from collections.abc import Iterator, Mapping

from nightly.engine import buildx
from nightly.engine.mounts import ARCHIVE, Mount
from nightly.plan.model import Build, cell_key
from nightly.run.context import Run
from nightly.store.caches import CACHE_ERRORS, pack
from nightly.store.record import CacheCounts
from nightly.support.text import slug


class TravellingCaches:
    def __init__(self, run: Run, build: Build, builder: buildx.Builder, platform: str, contexts: Mapping[str, str]):
        self._run, self._build, self._platform = run, build, platform
        self._builder, self._contexts = builder, contexts
        self._key = cell_key(build.owner)
        # Mounts of one id would otherwise be shared by all cells, and by a pull request with the real nights.
        self.namespace = slug(run.config.name, run.store.scope, build.line(platform))

    def _mounts(self) -> Iterator[tuple[Mount, str]]:
        for name, mount in self._build.mounts[self._platform].items():
            shell = self._contexts.get(mount.base, "")
            if shell.startswith("docker-image://"):
                prefix = slug(name, self._build.name, self._platform)
                yield Mount(self._builder, self._platform, self.namespace, name, mount.ownership, shell), prefix
            else:
                self._run.warn(f"the cache {name} of {self._build.name} cannot travel: its stage starts from no image")

    def restore(self) -> Iterator[str]:
        """Yields what it did, for the log."""
        caches = self._run.store.caches
        for mount, prefix in self._mounts():
            try:
                with self._run.state.scratch() as folder:
                    if not (archive := caches.find(prefix, self._key)):
                        yield f"cache {mount.id}: none is stored yet"
                    elif mount.stamp(folder) >= (archive.stamp if archive.key == self._key else 1):
                        yield f"cache {mount.id}: the builder is warm"
                    else:
                        caches.download(archive, folder / ARCHIVE)
                        mount.restore(folder, archive.stamp)
                        yield f"cache {mount.id}: restored from {archive.name}"
            except (*CACHE_ERRORS, buildx.BuildFailed) as error:
                self._run.warn(f"could not restore the cache {mount.id} of {self._build.name}: {error}")

    def save(self) -> list[CacheCounts]:
        caches, counts = self._run.store.caches, []
        for mount, prefix in self._mounts():
            try:
                with self._run.state.scratch() as folder:
                    archive = caches.new(prefix, self._key)
                    exported, counted = mount.export(folder, archive.stamp)
                    counts += [CacheCounts(hits=counted[0], misses=counted[1])] if counted else []
                    pack([exported], folder / ARCHIVE, self._run.config.cache(mount.id).max_size, whole_folders=False)
                    caches.save(archive, folder / ARCHIVE)
            except (*CACHE_ERRORS, buildx.BuildFailed) as error:
                self._run.warn(f"could not save the cache {mount.id} of {self._build.name}: {error}")
        return counts
