"""Decides when a build's cache mounts are restored and saved: before it, now and then during it, and after it.

A transfer that fails costs only time, so it is a warning, unless the image lacks the tools for any transfer.
"""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path

from nightly.cache import mounts
from nightly.cache.mounts import Mount
from nightly.cache.stored import CACHE_ERRORS, CacheSpec, StoredCaches
from nightly.cache.sync import CacheSync
from nightly.cache.transfer import LacksTools, Transfer
from nightly.config.model import Config
from nightly.engine import buildx
from nightly.plan import instructions
from nightly.plan.model import Build
from nightly.records.record import CacheCounts
from nightly.records.store import Store
from nightly.support import retry, stop
from nightly.support.errors import NightlyError, logger
from nightly.support.state import State
from nightly.support.text import fingerprint, slug

# A running build's caches are saved after the first wait, and then after twice as long each time.
# Each save takes seconds from the compilers, and adds a layer that other builders must restore.
_FIRST_SAVE, _LONGEST_BETWEEN_SAVES = 60.0, 300.0
_SHORT_STEP = 4  # seconds; a step that ends sooner has lost little without its cache
_LEAST_WAIT, _MOST_WAIT = 30, 3600  # seconds, for a registry that is down when a cache is to be restored
# Kubernetes kills a pod 30 s after its SIGTERM.
_AFTER_SIGNAL = 25


class BuildCaches:
    """The cache mounts of one run's builds."""

    def __init__(self, config: Config, store: Store, state: State, scratch: Path) -> None:
        self._config, self._store, self._state, self._scratch = config, store, state, scratch
        self._stored = StoredCaches(store.cache_documents, store.scope)
        self._transfers: dict[tuple[buildx.Builder, CacheSpec], Transfer] = {}
        self._uses: list[CacheUse] = []
        self._lock = threading.Lock()

    def of(self, build: Build, platform: str) -> list[CacheSpec]:
        """Returns the stored cache behind each of a build's mounts."""
        return [
            CacheSpec(name, build.name, platform, build.cache_keys[name], self._config.cache(name).max_size)
            for name in build.mounts[platform]
        ]

    def namespace(self, build: Build, platform: str) -> str:
        """Returns what keeps these mounts apart from those of other keys, images, scopes and projects."""
        keys = [build.cache_keys[mount_id] for mount_id in sorted(build.mounts[platform])] or [build.first_cell]
        key = fingerprint(keys[0] if len(set(keys)) == 1 else keys, 16)
        return slug(self._store.scope, f"{slug(build.name, platform)}.{key}", self._store.project)

    def use(
        self, build: Build, request: buildx.BuildRequest, log: Callable[[str], None], release: Callable[[], None]
    ) -> "CacheUse":
        """Returns a build's use of its caches. It calls `release` when the next build may have them."""
        transfers = {}
        for spec in self.of(build, request.platform):
            written = build.mounts[request.platform][spec.cache_id]
            mount = Mount(request, self.namespace(build, request.platform), spec.cache_id, written)
            transfers[self._transfer(request.builder, spec)] = mount
        use = CacheUse(build, transfers, log, release)
        self._uses.append(use)
        return use

    def _transfer(self, builder: buildx.Builder, spec: CacheSpec) -> Transfer:
        with self._lock:
            if (builder, spec) not in self._transfers:
                folder = Path(tempfile.mkdtemp(dir=self._scratch))
                self._transfers[builder, spec] = Transfer(CacheSync(self._stored, spec, self._state, folder), folder)
            return self._transfers[builder, spec]

    def finish(self) -> None:
        """Waits for the saves that a signal has cut in on, and frees what the transfers left on the builders."""
        if wait([use.saved for use in self._uses if use.saved], _AFTER_SIGNAL).not_done:
            logger.warning(f"gave up saving the caches after {_AFTER_SIGNAL} s")
        elif not stop.requested():
            for transfer in self._transfers.values():
                with contextlib.suppress(*CACHE_ERRORS):
                    transfer.close()
            builders = {builder for builder, _ in self._transfers}
            stop.in_parallel(lambda builder: mounts.remove_leftovers(builder, self._stored.repository), builders)


class CacheUse:
    """One build's use of its caches, from the restore to the end of its last step that mounts one."""

    def __init__(
        self, build: Build, transfers: dict[Transfer, Mount], log: Callable[[str], None], release: Callable[[], None]
    ) -> None:
        self.saved: Future[list[CacheCounts]] | None = None  # ends when all is stored, with ccache's counts
        self._build, self._transfers, self._log = build, transfers, log
        self._started = time.monotonic()
        self._restored: set[Transfer] = set()
        # For each cache, the steps that mount it and have ended well, and whether each really ran.
        self._steps: dict[str, dict[str, bool]] = {mount.id: {} for mount in transfers.values()}
        self._ended: Future[None] = Future()
        self._released: Future[None] = Future()
        self._released.add_done_callback(lambda _: release())

    def begin(self, last_build_seconds: float) -> None:
        """Restores the caches, and starts saving them now and then."""
        self.restore(last_build_seconds)
        if self._transfers:
            with stop.shielded():
                self.saved = stop.spawn(self._save_until_ended)

    def restore(self, last_build_seconds: float) -> None:
        """Restores the caches. By itself, this stores nothing."""
        # A cold build would take longer than the last one did, so the registry is worth waiting for that long.
        seconds = min(max(last_build_seconds, _LEAST_WAIT), _MOST_WAIT)
        with retry.budget(seconds):
            for transfer, mount in self._transfers.items():
                with self._reporting_faults("restore", mount):
                    self._say(mount, transfer.restore(mount, self._build.first_cell))
                    self._restored.add(transfer)

    def step_began(self, step: str) -> None:
        """Until a step mounts a cache, nothing keeps BuildKit from dropping it. So it is looked at again then."""

        def restore_if_it_lasts() -> None:
            if not wait([self._ended], _SHORT_STEP).done:
                for transfer, mount in self._transfers.items():
                    if mount.id in mounted and not mount.written.exclusive:
                        with self._reporting_faults("restore", mount):
                            self._restore_if_dropped(transfer, mount)

        if mounted := _caches_mounted_by(step):
            stop.spawn(restore_if_it_lasts)

    def _restore_if_dropped(self, transfer: Transfer, mount: Mount) -> None:
        if said := transfer.restore_if_dropped():
            self._restored.discard(transfer)  # what came back cannot be told from what the build has used
            self._say(mount, said)

    def step_ended(self, step: str, ran: bool) -> None:
        """Takes a step that has ended well. With the last one that mounts a cache, the use ends."""
        for cache_id in _caches_mounted_by(step) & self._steps.keys():
            self._steps[cache_id][step] = ran
        if all(len(self._steps[mount.id]) >= mount.written.steps for mount in self._transfers.values()):
            self.end()

    def end(self) -> None:
        """Ends the use. The last save goes on in the background, beside the push and the next build."""
        if not self._ended.done():
            self._ended.set_result(None)

    def abandon(self) -> None:
        """Gives up on the mounts of a builder that has died. Each try to read them would take minutes."""
        self._transfers = {}

    def close(self) -> None:
        """Ends the use, and waits until the next build may have the caches."""
        self.end()
        if self.saved:
            with contextlib.suppress(stop.Interrupted):  # no next build starts then
                stop.result(self._released)

    def _save_until_ended(self) -> list[CacheCounts]:
        try:
            meanwhile = stop.spawn(self._save_now_and_then)  # the next build must not wait for such a save
            self._ended.result()
            counts = self._list_at_end()
            self._save(exclusive_mounts=True)  # a build that came in now would be handed an empty mount
        finally:
            self._released.set_result(None)
        meanwhile.result()
        self._save(exclusive_mounts=False)
        return counts

    def _save_now_and_then(self) -> None:
        pause = _FIRST_SAVE
        while not wait([self._ended], pause).done:
            pause = min(2 * pause, _LONGEST_BETWEEN_SAVES)
            for transfer, mount in self._transfers.items():
                if mount.written.exclusive:  # it cannot be read while the build has it
                    continue
                try:
                    self._restore_if_dropped(transfer, mount)
                    self._say(mount, transfer.save())
                except CACHE_ERRORS as error:
                    self._say(mount, f"not saved for now: {error}")

    def _list_at_end(self) -> list[CacheCounts]:
        counts = []
        for transfer, mount in self._transfers.items():
            steps = self._steps[mount.id]
            ran_all_steps = len(steps) >= mount.written.steps and all(steps.values())
            with self._reporting_faults("save", mount):
                if found := transfer.end_build(full=ran_all_steps and transfer in self._restored):
                    counts.append(found)
        return counts

    def _save(self, *, exclusive_mounts: bool) -> None:
        with retry.budget(retry.worth_waiting(time.monotonic() - self._started)):
            for transfer, mount in self._transfers.items():
                if mount.written.exclusive == exclusive_mounts:
                    with self._reporting_faults("save", mount):
                        self._say(mount, transfer.save())

    def _say(self, mount: Mount, text: str) -> None:
        self._log(f"nightly: cache {mount.id}: {text}\n")

    @contextlib.contextmanager
    def _reporting_faults(self, action: str, mount: Mount) -> Iterator[None]:
        what = f"the cache {mount.id} of {self._build.name} in {self._build.first_cell}"
        try:
            yield
        except LacksTools as error:
            # No night would ever have this cache, so going on would compile everything again each time.
            raise NightlyError(f"cannot copy {what}: {error}") from None
        except CACHE_ERRORS as error:
            logger.warning(f"could not {action} {what}: {error}")


def _caches_mounted_by(step: str) -> set[str]:
    """Returns the ids of the caches that a step mounts. BuildKit names one `[stage 2/5] RUN --mount=... make`."""
    _, run, rest = step.partition("RUN ")
    ids = set()
    for instruction in instructions.read(run + rest):
        for word in instruction.flags:
            flag, _, value = instructions.expand(word, {}).partition("=")
            options = instructions.options(value)
            if flag == "--mount" and options.get("type", "").lower() == "cache":
                ids.add(options.get("id", ""))
    return ids
