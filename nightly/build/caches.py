"""Finds the stored cache behind each mount of a run's builds, and tidies up after the run."""

import contextlib
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path

from nightly.build.cache_use import CacheUse
from nightly.build.shared_cache import TRANSFER_ERRORS, CacheUser, SharedCache
from nightly.build.turns import Sharer
from nightly.cache import mounts
from nightly.cache.mounts import Mount
from nightly.cache.stored import CacheName, Caches, CacheSpec
from nightly.cache.sync import CacheSync
from nightly.config.model import Config
from nightly.engine import buildx, toolbox
from nightly.plan.model import Build, cell_key
from nightly.plan.traits import settings, traits
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.log import logger
from nightly.support.once import Once
from nightly.support.state import State
from nightly.support.text import fingerprint, slug

# Kubernetes kills a pod 30 s after its SIGTERM.
_AFTER_SIGNAL = 25


class BuildCaches:
    """The cache mounts of one run's builds."""

    def __init__(self, config: Config, store: Store, state: State, scratch: Path) -> None:
        self._config, self._store, self._state, self._scratch = config, store, state, scratch
        self._shared: dict[tuple[buildx.Builder, CacheSpec], SharedCache] = {}
        self._toolbox: Once[Path] = Once()
        self._uses: list[CacheUse] = []
        self._lock = threading.Lock()

    def of(self, build: Build, platform: str) -> list[CacheSpec]:
        """Returns the stored cache behind each of a build's mounts."""
        return [
            CacheSpec(name, build.name, platform, build.cache_keys[name], self._config.cache(name).max_size)
            for name in build.mounts[platform]
        ]

    def sharer(self, build: Build, platform: str) -> Sharer:
        """Returns what decides when a build may have its caches."""
        alone = any(mount.exclusive for mount in build.mounts[platform].values())
        return Sharer(tuple(self.of(build, platform)), settings(build), alone)

    def namespace(self, build: Build, platform: str) -> str:
        """Returns what keeps these mounts apart from those of other keys, images, scopes and projects."""
        keys = sorted({build.cache_keys[mount_id] for mount_id in build.mounts[platform]}) or [build.first_cell]
        key = fingerprint(keys[0] if len(keys) == 1 else keys, 16)
        return slug(self._store.scope, f"{slug(build.name, platform)}.{key}", self._store.project)

    def use(
        self, build: Build, request: buildx.Request, log: Callable[[str], None], done: Callable[[bool], None]
    ) -> CacheUse:
        """Returns a build's use of its caches. When that ends, `done` is told whether all the steps ran."""
        users = {}
        for spec in self.of(build, request.platform):
            found = build.mounts[request.platform][spec.cache_id]
            mount = Mount(
                builder=request.builder,
                platform=request.platform,
                namespace=self.namespace(build, request.platform),
                id=spec.cache_id,
                options=found.ownership + (",sharing=locked" if found.exclusive else ""),
                tools=request.contexts.get(found.base, ""),
                context=request.context,
            )
            archive = CacheName(spec.name.prefix, cell_key(build.first_cell))
            user = CacheUser(mount, build.first_cell, traits(build), archive, found.steps, found.exclusive)
            users[self._open(request.builder, spec)] = user
        use = CacheUse(users, f"{build.name} in {build.first_cell}", log, done, self._uses)
        self._uses.append(use)
        return use

    def _open(self, builder: buildx.Builder, spec: CacheSpec) -> SharedCache:
        def lend_tools() -> Path:
            return self._toolbox((), lambda: toolbox.make(self._scratch / "nightly-cache-tools"))

        with self._lock:
            if (builder, spec) not in self._shared:
                folder = Path(tempfile.mkdtemp(dir=self._scratch))
                sync = CacheSync(
                    Caches(self._store.cache_documents, self._store.scope), spec, self._state.folder, folder
                )
                self._shared[builder, spec] = SharedCache(
                    Caches(self._store.cache_documents, self._store.scope), sync, folder, lend_tools
                )
            return self._shared[builder, spec]

    def finish(self) -> None:
        """Waits for the saves that a signal has cut in on, and frees what the transfers left on the builders."""
        if wait([use.saved for use in self._uses if use.saved], _AFTER_SIGNAL).not_done:
            logger.warning(f"gave up saving the caches after {_AFTER_SIGNAL} s")
        elif not stop.requested():
            for cache in self._shared.values():
                with contextlib.suppress(*TRANSFER_ERRORS):
                    cache.close()
            builders = {builder for builder, _ in self._shared}
            stop.in_parallel(
                lambda builder: mounts.remove_leftovers(
                    builder, Caches(self._store.cache_documents, self._store.scope).repository
                ),
                builders,
            )
