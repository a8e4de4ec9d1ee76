"""Carries the caches of checks, such as compiled GPU kernels, into and out of their containers."""

import contextlib
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from nightly.config.model import Config
from nightly.plan.model import Job, PlannedCheck
from nightly.store.caches import CACHE_ERRORS, KernelCache
from nightly.store.store import Store
from nightly.support.failures import Warn
from nightly.support.files import below_top
from nightly.support.once import Memo
from nightly.support.text import slug


class KernelCaches:
    """The caches that one run's checks use. A failure here only costs time, so it is a warning."""

    def __init__(self, config: Config, store: Store, folder: Path, warn: Warn) -> None:
        self._config, self._store, self._folder, self._warn = config, store, folder, warn
        self._open: Memo[KernelCache] = Memo()

    def paths(self, job: Job, check: PlannedCheck) -> list[str]:
        """The folders in the container where the check finds its caches."""
        return list(self._of(job, check))

    def restore(self, job: Job, check: PlannedCheck, upload: tarfile.TarFile) -> None:
        """Adds the caches' files to the archive that the container starts with."""
        for path, cache in self._of(job, check).items():
            with self._only_costs_time(f"restore the cache at {path}"):
                if packed := cache.current():
                    with tarfile.open(packed) as stored:
                        for member in stored:
                            member.name = f"{path.strip('/')}/{below_top(member.name)}"
                            upload.addfile(member, stored.extractfile(member) if member.isfile() else None)

    def keep(self, job: Job, check: PlannedCheck, downloads: Mapping[str, Path]) -> None:
        """Takes in what a container left in the caches, given a tar file for each path."""
        for path, cache in self._of(job, check).items():
            with self._only_costs_time(f"keep the cache at {path}"):
                cache.merge(downloads[path])

    def save(self, job: Job, check: PlannedCheck) -> None:
        """Stores what the check's caches have gained."""
        for path, cache in self._of(job, check).items():
            with self._only_costs_time(f"save the cache at {path}"):
                cache.save()

    def _of(self, job: Job, check: PlannedCheck) -> dict[str, KernelCache]:
        def opened(name: str) -> KernelCache:
            prefix, key = slug(name, *job.id), job.build.key[:16] if job.build else ""
            cap = self._config.cache(name).max_size
            return self._open(prefix, lambda: KernelCache(self._store.caches, prefix, key, cap, self._folder))

        return {self._config.cache(name).path or f"/cache/{name}": opened(name) for name in check.spec.caches}

    @contextlib.contextmanager
    def _only_costs_time(self, action: str) -> Iterator[None]:
        try:
            yield
        except CACHE_ERRORS as error:
            self._warn(f"could not {action}: {error}")
