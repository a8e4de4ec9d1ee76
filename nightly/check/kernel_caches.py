"""Carries the caches of checks, such as compiled GPU kernels, into and out of their containers."""

import contextlib
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from nightly.check.kernel_store import KernelCache
from nightly.config.model import Config
from nightly.plan.model import Job, PlannedCheck
from nightly.plan.traits import traits
from nightly.store.cache_sync import CacheSync
from nightly.store.caches import CACHE_ERRORS, CacheName, CacheSpec
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support.failures import Warn
from nightly.support.files import below_top
from nightly.support.once import Memo
from nightly.support.text import slug


class KernelCaches:
    """The caches that one run's checks use. A failure here only costs time, so it is a warning."""

    def __init__(self, config: Config, store: Store, state: State, folder: Path, warn: Warn) -> None:
        self._config, self._store, self._state, self._folder, self._warn = config, store, state, folder, warn
        self._open: Memo[KernelCache] = Memo()

    def paths(self, job: Job, check: PlannedCheck) -> list[str]:
        """The folders in the container where the check finds its caches."""
        return list(self._ids(check))

    def restore(self, job: Job, check: PlannedCheck, upload: tarfile.TarFile) -> None:
        """Adds the caches' files to the archive that the container starts with."""
        for path, name in self._ids(check).items():
            with self._only_costs_time(f"restore the cache at {path}"):
                archive = CacheName(slug(name, *job.id), job.build.key[:16] if job.build else "")
                if packed := self._cache(job, name).current(
                    job.cell.name, traits(job.build) if job.build else (), archive
                ):
                    with tarfile.open(packed) as stored:
                        for member in stored:
                            member.name = f"{path.strip('/')}/{below_top(member.name)}"
                            upload.addfile(member, stored.extractfile(member) if member.isfile() else None)

    def keep(self, job: Job, check: PlannedCheck, downloads: Mapping[str, Path]) -> None:
        """Takes in what a container left in the caches, given a tar file for each path."""
        for path, name in self._ids(check).items():
            with self._only_costs_time(f"keep the cache at {path}"):
                self._cache(job, name).merge(downloads[path])

    def save(self, job: Job, check: PlannedCheck) -> None:
        """Stores what the check's caches have gained."""
        for path, name in self._ids(check).items():
            with self._only_costs_time(f"save the cache at {path}"):
                self._cache(job, name).save()

    def _ids(self, check: PlannedCheck) -> dict[str, str]:
        return {self._config.cache(name).path or f"/cache/{name}": name for name in check.spec.caches}

    def _cache(self, job: Job, name: str) -> KernelCache:
        def opened() -> KernelCache:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            # The cap is applied here, to whole kernels, and not by the store, to files.
            sync = CacheSync(self._store.caches, spec, self._state.folder, folder, self._warn)
            return KernelCache(self._store.caches, sync, self._config.cache(name).max_size, folder, self._warn)

        spec = CacheSpec(name, job.name, "checks", job.cache_keys[name], sys.maxsize)
        return self._open(spec, opened)

    @contextlib.contextmanager
    def _only_costs_time(self, action: str) -> Iterator[None]:
        try:
            yield
        except CACHE_ERRORS as error:
            self._warn(f"could not {action}: {error}")
