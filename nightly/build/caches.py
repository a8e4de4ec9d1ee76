"""Restores a build's cache mounts before it, and saves them during and after it. A failure here only costs time."""

import contextlib
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path

from nightly.build.head_start import mount_pattern
from nightly.build.shared_cache import TRANSFER_ERRORS, CacheUser, SharedCache
from nightly.config.model import Config
from nightly.engine import buildx, mounts, toolbox
from nightly.engine.mounts import Mount
from nightly.plan.model import Build, cell_key
from nightly.plan.traits import traits
from nightly.store.cache_sync import CacheSync
from nightly.store.caches import CacheName, CacheSpec
from nightly.store.record import CacheCounts
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support import retry, stop
from nightly.support.failures import Warn
from nightly.support.once import Memo
from nightly.support.text import fingerprint, slug

# A running build's caches are saved after the first wait, and then after twice as long each time.
_FIRST_SAVE, _LONGEST_BETWEEN_SAVES = 15.0, 300.0
# A cold compile costs more than this wait for a registry.
_RESTORE_PATIENCE = 30
# Kubernetes kills a pod 30 s after its SIGTERM.
_AFTER_SIGNAL = 25


class BuildCaches:
    """The cache mounts of one run's builds."""

    def __init__(self, config: Config, store: Store, state: State, scratch: Path, warn: Warn) -> None:
        self._config, self._store, self._state, self._scratch, self._warn = config, store, state, scratch, warn
        self._shared: dict[tuple[buildx.Builder, CacheSpec], SharedCache] = {}
        self._toolbox: Memo[Path] = Memo()
        self._turns: list[CacheTurn] = []
        self._lock = threading.Lock()

    def of(self, build: Build, platform: str) -> list[CacheSpec]:
        """Returns the stored cache behind each of a build's mounts."""
        return [
            CacheSpec(name, build.name, platform, build.cache_keys[name], self._config.cache(name).max_size)
            for name in build.mounts[platform]
        ]

    def namespace(self, build: Build, platform: str) -> str:
        """Returns what keeps these mounts apart from those of other keys, images, scopes and projects."""
        keys = sorted({build.cache_keys[mount_id] for mount_id in build.mounts[platform]}) or [build.first_cell]
        key = fingerprint(keys[0] if len(keys) == 1 else keys, 16)
        return slug(self._store.scope, f"{slug(build.name, platform)}.{key}", self._store.project)

    def turn(
        self, build: Build, request: buildx.Request, log: Callable[[str], None], done: Callable[[], None]
    ) -> "CacheTurn":
        """Returns a build's turn with its caches. It calls `done` when the next build may have them."""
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
        self._turns.append(turn := CacheTurn(users, f"{build.name} in {build.first_cell}", log, self._warn, done))
        return turn

    def _open(self, builder: buildx.Builder, spec: CacheSpec) -> SharedCache:
        def lend_tools() -> Path:
            return self._toolbox((), lambda: toolbox.make(self._scratch / "nightly-cache-tools"))

        with self._lock:
            if (builder, spec) not in self._shared:
                folder = Path(tempfile.mkdtemp(dir=self._scratch))
                sync = CacheSync(self._store.caches, spec, self._state.folder, folder, self._warn)
                self._shared[builder, spec] = SharedCache(self._store.caches, sync, folder, lend_tools, self._warn)
            return self._shared[builder, spec]

    def finish(self) -> None:
        """Waits for the saves that a signal has cut in on, and frees what the transfers left on the builders."""
        unsaved = [turn.saved for turn in self._turns if turn.saved and not turn.saved.done()]
        if wait(unsaved, _AFTER_SIGNAL).not_done:
            self._warn(f"gave up saving the caches after {_AFTER_SIGNAL} s")
        elif not stop.requested():
            for cache in self._shared.values():
                with contextlib.suppress(*TRANSFER_ERRORS):
                    cache.close()
            builders = {builder for builder, _ in self._shared}
            stop.in_parallel(lambda builder: mounts.remove_leftovers(builder, self._store.caches.repository), builders)


class CacheTurn:
    """The time in which one build has its caches on a builder to itself: from the restore to its last compile step."""

    def __init__(
        self,
        users: dict[SharedCache, CacheUser],
        where: str,
        log: Callable[[str], None],
        warn: Warn,
        done: Callable[[], None],
    ) -> None:
        self.saved: Future[list[CacheCounts]] | None = None
        self._users, self._where, self._log, self._warn, self._done = users, where, log, warn, done
        self._started = time.monotonic()
        self._restored: set[SharedCache] = set()
        self._steps: dict[str, bool] = {}  # those that have ended well, and whether each really ran
        self._over: Future[None] = Future()
        self._passed_on: Future[None] = Future()

    def begin(self) -> None:
        """Restores the caches, and starts saving them now and then."""
        for cache, user in self._users.items():
            with self._only_a_warning("restore", user), retry.patience(_RESTORE_PATIENCE):
                self._log(f"nightly: cache {user.mount.id}: {cache.restore(user)}\n")
                self._restored.add(cache)
        if self._users:
            with stop.shielded():
                self.saved = stop.spawn(self._save_until_over)

    def step_ended(self, step: str, ran: bool) -> None:
        """Takes a step that has ended well. With the last one that mounts a cache, the turn is over."""
        self._steps[step] = ran
        if all(len(self._steps_of(user)) >= user.steps for user in self._users.values()):
            self.end()

    def end(self) -> None:
        """Ends the turn. The caches are saved in the background."""
        if not self._over.done():
            self._over.set_result(None)

    def wait_until_passed_on(self) -> None:
        """Waits until the next build may have the caches, which is before they are saved."""
        if self.saved:
            stop.result(self._passed_on)

    def _steps_of(self, user: CacheUser) -> list[bool]:
        mounts_it = re.compile(mount_pattern(user.mount.id))
        return [ran for step, ran in list(self._steps.items()) if mounts_it.search(step)]

    def _save_until_over(self) -> list[CacheCounts]:
        try:
            pause = _FIRST_SAVE
            while not wait([self._over], pause).done:
                pause = min(2 * pause, _LONGEST_BETWEEN_SAVES)
                self._save_meanwhile()
            counts = self._look_back()
            self._save(exclusive=True)  # a build that came in now would be handed an empty mount
        finally:
            self._done()
            self._passed_on.set_result(None)
        self._save(exclusive=False)
        return counts

    def _save_meanwhile(self) -> None:
        for cache, user in self._users.items():
            try:
                if not user.exclusive:
                    cache.look()
                    self._log(f"nightly: cache {user.mount.id}: {cache.save()}\n")
            except TRANSFER_ERRORS as error:
                self._log(f"nightly: cache {user.mount.id}: not saved for now: {error}\n")

    def _look_back(self) -> list[CacheCounts]:
        counts = []
        for cache, user in self._users.items():
            steps = self._steps_of(user)
            with self._only_a_warning("save", user):
                if found := cache.end_build(full=cache in self._restored and len(steps) >= user.steps and all(steps)):
                    counts.append(found)
        return counts

    def _save(self, exclusive: bool) -> None:
        with retry.patience(retry.worth_waiting(time.monotonic() - self._started)):
            for cache, user in self._users.items():
                if user.exclusive == exclusive:
                    with self._only_a_warning("save", user):
                        self._log(f"nightly: cache {user.mount.id}: {cache.save()}\n")

    @contextlib.contextmanager
    def _only_a_warning(self, action: str, user: CacheUser) -> Iterator[None]:
        try:
            yield
        except TRANSFER_ERRORS as error:
            self._warn(f"could not {action} the cache {user.mount.id} of {self._where}: {error}")
