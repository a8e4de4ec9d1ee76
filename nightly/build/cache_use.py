"""Restores a build's cache mounts before it, and saves them during and after it. A failure here only costs time."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait

from nightly.build.head_start import mount_pattern
from nightly.build.shared_cache import TRANSFER_ERRORS, CacheUser, SharedCache
from nightly.records.record import CacheCounts
from nightly.support import retry, stop
from nightly.support.log import logger

# A running build's caches are saved after the first wait, and then after twice as long each time.
_FIRST_SAVE, _LONGEST_BETWEEN_SAVES = 15.0, 300.0
# A cold compile costs more than this wait for a registry.
_RESTORE_PATIENCE = 30
# Builds of one turn that end within so many seconds of each other share one listing.
_ENDS_TOGETHER = 5


class CacheUse:
    """One build's use of its caches, from the restore to the end of its last step that mounts one."""

    def __init__(
        self,
        users: dict[SharedCache, CacheUser],
        where: str,
        log: Callable[[str], None],
        done: Callable[[bool], None],
        all_uses: Sequence["CacheUse"],  # of the run, and still growing
    ) -> None:
        self.saved: Future[list[CacheCounts]] | None = None
        self._users, self._where, self._log, self._done = users, where, log, done
        self._all_uses = all_uses
        self._started = time.monotonic()
        self._restored: set[SharedCache] = set()
        self._steps: dict[str, bool] = {}  # those that have ended well, and whether each really ran
        self._over: Future[float] = Future()  # when, by the monotonic clock
        self._listed: Future[None] = Future()

    def begin(self) -> None:
        """Restores the caches, once the builds that have ended have listed them, and starts saving now and then."""
        stop.all_done(other._listed for other in self._sharers() if other._over.done())
        for cache, user in self._users.items():
            with self._only_a_warning("restore", user), retry.budget(_RESTORE_PATIENCE):
                self._log(f"nightly: cache {user.mount.id}: {cache.restore(user)}\n")
                self._restored.add(cache)
        if self._users:
            with stop.shielded():
                self.saved = stop.spawn(self._save_until_over)

    def step_ended(self, step: str, ran: bool) -> None:
        """Takes a step that has ended well. With the last one that mounts a cache, the use is over."""
        self._steps[step] = ran
        if all(len(self._steps_of(user)) >= user.steps for user in self._users.values()):
            self.end()

    def end(self) -> None:
        """Lets the next build have the caches. They are saved in the background."""
        if not self._over.done():
            self._over.set_result(time.monotonic())
            self._done(all(map(self._ran_all_steps, self._users.values())))

    def _sharers(self) -> list["CacheUse"]:
        return [other for other in list(self._all_uses) if other.saved and other._users.keys() & self._users.keys()]

    def _steps_of(self, user: CacheUser) -> list[bool]:
        mounts_it = re.compile(mount_pattern(user.mount.id))
        return [ran for step, ran in list(self._steps.items()) if mounts_it.search(step)]

    def _ran_all_steps(self, user: CacheUser) -> bool:
        steps = self._steps_of(user)
        return len(steps) >= user.steps and all(steps)

    def _save_until_over(self) -> list[CacheCounts]:
        try:
            meanwhile = stop.spawn(self._save_meanwhile)  # the next build must not wait for such a save
            ended_at = self._over.result()
            wait([other._over for other in self._sharers()], _ENDS_TOGETHER)
            counts = self._look_back(ended_at)
            self._save(exclusive=True)  # a build that came in now would be handed an empty mount
        finally:
            self._listed.set_result(None)
        meanwhile.result()
        self._save(exclusive=False)
        return counts

    def _save_meanwhile(self) -> None:
        pause = _FIRST_SAVE
        while not wait([self._over], pause).done:
            pause = min(2 * pause, _LONGEST_BETWEEN_SAVES)
            for cache, user in self._users.items():
                try:
                    if not user.exclusive:
                        cache.look()
                        self._log(f"nightly: cache {user.mount.id}: {cache.save()}\n")
                except TRANSFER_ERRORS as error:
                    self._log(f"nightly: cache {user.mount.id}: not saved for now: {error}\n")

    def _look_back(self, ended_at: float) -> list[CacheCounts]:
        counts = []
        for cache, user in self._users.items():
            with self._only_a_warning("save", user):
                full = cache in self._restored and self._ran_all_steps(user)
                if found := cache.end_build(user, ended_at, full):
                    counts.append(found)
        return counts

    def _save(self, exclusive: bool) -> None:
        with retry.budget(retry.worth_waiting(time.monotonic() - self._started)):
            for cache, user in self._users.items():
                if user.exclusive == exclusive:
                    with self._only_a_warning("save", user):
                        self._log(f"nightly: cache {user.mount.id}: {cache.save()}\n")

    @contextlib.contextmanager
    def _only_a_warning(self, action: str, user: CacheUser) -> Iterator[None]:
        try:
            yield
        except TRANSFER_ERRORS as error:
            logger.warning(f"could not {action} the cache {user.mount.id} of {self._where}: {error}")
