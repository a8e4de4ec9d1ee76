"""Carries a build's cache mounts between the store and the builder. A failure here only costs time."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from nightly.engine import buildx
from nightly.engine.mounts import ARCHIVE, Mount
from nightly.plan.model import Build, cell_key
from nightly.run.context import Run
from nightly.store.caches import CACHE_ERRORS, pack
from nightly.store.record import CacheCounts
from nightly.support.files import write_atomic
from nightly.support.text import slug


class TravellingCaches:
    def __init__(self, run: Run, build: Build, builder: buildx.Builder, platform: str, contexts: Mapping[str, str]):
        self._run, self._build, self._platform = run, build, platform
        self._builder, self._contexts = builder, contexts
        self._key, self._where = cell_key(build.owner), f"{build.name} in {build.owner}"
        # Mounts of one id would otherwise be shared by all cells, and by a pull request with the real nights.
        self.namespace = slug(run.store.scope, build.line(platform), run.store.project)

    def _mounts(self) -> Iterator[tuple[Mount, str]]:
        for name, mount in self._build.mounts[self._platform].items():
            shell = self._contexts.get(mount.base, "")
            if shell.startswith("docker-image://"):
                prefix = slug(name, self._build.name, self._platform)
                yield Mount(self._builder, self._platform, self.namespace, name, mount.ownership, shell), prefix
            else:
                self._run.warn(f"the cache {name} of {self._build.name} cannot travel: its stage starts from no image")

    def _note(self, mount: Mount) -> Path:
        """Where this machine notes the stamp that it last left in the mount."""
        return self._run.state.folder / "warm" / slug(mount.builder.name, mount.namespace, mount.id)

    def _holds(self, mount: Mount, stamp: int, held: Collection[str] | None, folder: Path) -> bool:
        """Looking inside a mount takes a build, so the two cheaper answers come first."""
        if held is not None and f"{mount.namespace}/{mount.id}" not in held:
            return False
        noted = self._note(mount).read_text() if held and self._note(mount).exists() else ""
        return noted == str(stamp) or mount.stamp(folder) >= stamp

    def restore(self, held: Callable[[], Collection[str] | None]) -> Iterator[str]:
        """`held` lists the builder's mounts. Yields what it did, for the log."""
        caches = self._run.store.caches
        for mount, prefix in self._mounts():
            try:
                with self._run.state.scratch() as folder:
                    if not (archive := caches.find(prefix, self._key)):
                        yield f"cache {mount.id}: none is stored yet"
                    elif self._holds(mount, archive.stamp if archive.key == self._key else 1, held(), folder):
                        yield f"cache {mount.id}: the builder is warm"
                    else:
                        caches.download(archive, folder / ARCHIVE)
                        mount.restore(folder, archive.stamp)
                        yield f"cache {mount.id}: restored from {archive.name}"
            except (*CACHE_ERRORS, buildx.BuildFailed) as error:
                self._run.warn(f"could not restore the cache {mount.id} of {self._where}: {error}")

    def save(self) -> list[CacheCounts]:
        caches, counts = self._run.store.caches, []
        for mount, prefix in self._mounts():
            try:
                with self._run.state.scratch() as folder:
                    archive = caches.new(prefix, self._key)
                    exported, counted = mount.export(folder, archive.stamp)
                    write_atomic(self._note(mount), str(archive.stamp))
                    counts += [CacheCounts(hits=counted[0], misses=counted[1])] if counted else []
                    pack([exported], folder / ARCHIVE, self._run.config.cache(mount.id).max_size, whole_folders=False)
                    caches.save(archive, folder / ARCHIVE)
            except (*CACHE_ERRORS, buildx.BuildFailed) as error:
                self._run.warn(f"could not save the cache {mount.id} of {self._where}: {error}")
        return counts
