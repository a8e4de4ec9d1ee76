"""Restores cache mounts before the builds of a turn, and saves them during and after it. A failure only costs time."""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait

from nightly.build.head_start import mount_pattern
from nightly.build.shared_cache import TRANSFER_ERRORS, CacheUser, SharedCache
from nightly.store.record import CacheCounts
from nightly.support import retry, stop
from nightly.support.failures import Warn

# A running build's caches are saved after the first wait, and then after twice as long each time.
_FIRST_SAVE, _LONGEST_BETWEEN_SAVES = 15.0, 300.0
# A cold compile costs more than this wait for a registry.
_RESTORE_PATIENCE = 30


class CacheUse:
    """One build's use of its caches, from the restore to the end of its last step that mounts one."""

    def __init__(
        self, users: dict[SharedCache, CacheUser], where: str, log: Callable[[str], None], done: Callable[[bool], None]
    ) -> None:
        self.users, self.where, self.log = users, where, log
        self.restored: set[SharedCache] = set()
        self.over: Future[None] = Future()
        self.saved: Future[list[CacheCounts]] = Future()
        self._done = done
        self._steps: dict[str, bool] = {}  # those that have ended well, and whether each really ran

    def step_ended(self, step: str, ran: bool) -> None:
        """Takes a step that has ended well. With the last one that mounts a cache, the use is over."""
        self._steps[step] = ran
        if all(len(self._steps_of(user)) >= user.steps for user in self.users.values()):
            self.end()

    def end(self) -> None:
        """Lets the next build have the caches. They are saved in the background."""
        if not self.over.done():
            self.over.set_result(None)
            self._done(all(map(self.ran_all_steps, self.users)))

    def ran_all_steps(self, cache: SharedCache) -> bool:
        """Says whether every step that mounts the cache has really run, and ended well."""
        steps = self._steps_of(self.users[cache])
        return len(steps) >= self.users[cache].steps and all(steps)

    def _steps_of(self, user: CacheUser) -> list[bool]:
        mounts_it = re.compile(mount_pattern(user.mount.id))
        return [ran for step, ran in list(self._steps.items()) if mounts_it.search(step)]


class CacheTurn:
    """The time in which one build, or a few together, have the same caches on a builder."""

    def __init__(self, first: CacheUse, earlier: Collection["CacheTurn"], warn: Warn) -> None:
        self.uses = [first]
        self._users, self._earlier, self._warn = first.users, earlier, warn
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._saving: Future[None] | None = None
        self._over: Future[None] = Future()
        self._passed_on: Future[None] = Future()
        first.over.add_done_callback(self._one_ended)

    def join(self, use: CacheUse) -> bool:
        """Takes in another build, unless the turn is over."""
        with self._lock:
            if self._over.done():
                return False
            self.uses.append(use)
        use.over.add_done_callback(self._one_ended)
        return True

    def begin(self, use: CacheUse) -> None:
        """Restores the caches for one of its builds, and has them saved now and then."""
        stop.all_done(turn._passed_on for turn in self._earlier)
        for cache, user in use.users.items():
            with self._only_a_warning("restore", user), retry.patience(_RESTORE_PATIENCE):
                use.log(f"nightly: cache {user.mount.id}: {cache.restore(user)}\n")
                use.restored.add(cache)
        with self._lock, stop.shielded():
            self._saving = self._saving or stop.spawn(self._save_until_over)

    def _one_ended(self, _: Future[None]) -> None:
        with self._lock:
            if self._over.done() or not all(use.over.done() for use in self.uses):
                return
            self._over.set_result(None)
        if not self._saving:
            self._passed_on.set_result(None)
            for use in self.uses:
                use.saved.set_result([])

    def _save_until_over(self) -> None:
        try:
            meanwhile = stop.spawn(self._save_meanwhile)
            try:
                self._over.result()
                counts = self._look_back()
                self._save(exclusive=True)  # a build that came in now would be handed an empty mount
            finally:
                self._passed_on.set_result(None)
            meanwhile.result()
            self._save(exclusive=False)
        except BaseException as error:
            for use in self.uses:
                use.saved.set_exception(error)
        else:
            for number, use in enumerate(self.uses):
                use.saved.set_result([_part(total, number, len(self.uses)) for total in counts])

    def _save_meanwhile(self) -> None:
        pause = _FIRST_SAVE
        while not wait([self._over], pause).done:
            pause = min(2 * pause, _LONGEST_BETWEEN_SAVES)
            for cache, user in self._users.items():
                try:
                    if not user.exclusive:
                        cache.look()
                        self._log(user, cache.save())
                except TRANSFER_ERRORS as error:
                    self._log(user, f"not saved for now: {error}")

    def _look_back(self) -> list[CacheCounts]:
        counts = []
        for cache, user in self._users.items():
            full = [use.users[cache].cell for use in self.uses if cache in use.restored and use.ran_all_steps(cache)]
            with self._only_a_warning("save", user):
                if found := cache.end_turn(full):
                    counts.append(found)
        return counts

    def _save(self, exclusive: bool) -> None:
        with retry.patience(retry.worth_waiting(time.monotonic() - self._started)):
            for cache, user in self._users.items():
                if user.exclusive == exclusive:
                    with self._only_a_warning("save", user):
                        self._log(user, cache.save())

    def _log(self, user: CacheUser, text: str) -> None:
        for use in list(self.uses):
            use.log(f"nightly: cache {user.mount.id}: {text}\n")

    @contextlib.contextmanager
    def _only_a_warning(self, action: str, user: CacheUser) -> Iterator[None]:
        try:
            yield
        except TRANSFER_ERRORS as error:
            self._warn(f"could not {action} the cache {user.mount.id} of {self.uses[0].where}: {error}")


def _part(total: CacheCounts, number: int, builds: int) -> CacheCounts:
    """ccache has one set of counters, so builds that ran together get equal parts, which add up to the whole."""
    return CacheCounts(hits=(total.hits + number) // builds, misses=(total.misses + builds - 1 - number) // builds)
