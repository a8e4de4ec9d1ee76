"""The one retry policy: a few quick tries, and many more where giving up would lose finished work."""

import contextlib
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar, cast

import tenacity

from nightly.support import stop
from nightly.support.errors import TransientError

R = TypeVar("R")

ATTEMPTS = 5
LONGEST_WAIT = 300.0  # of those that a server asks for
LONGEST_BACKOFF = 20.0


@dataclass
class RetryBudget:
    """For how many seconds a transient fault is retried. The number may be raised while the work goes on."""

    seconds: float


_budget: ContextVar[RetryBudget | None] = ContextVar("retry budget", default=None)


@contextlib.contextmanager
def budget(seconds: float) -> Iterator[RetryBudget]:
    """In this block, and in the threads that it spawns, `retrying` keeps trying for this many seconds.

    A fault that outlasts them uses up the whole block's budget, so a dead registry is waited for only once.
    """
    granted = RetryBudget(seconds)
    token = _budget.set(granted)
    try:
        yield granted
    finally:
        _budget.reset(token)


def quick_tries() -> AbstractContextManager[RetryBudget]:
    """In this block, a fault gets only the few quick tries, whatever an enclosing block allows."""
    return budget(0)


def single_try() -> AbstractContextManager[RetryBudget]:
    """In this block, nothing is tried a second time."""
    return budget(-1)


def worth_waiting(build_seconds: float) -> float:
    """Returns the retry budget that a finished build deserves: a quarter of its time, from five minutes to an hour."""
    return min(max(build_seconds / 4, 300), 3600)


def retrying(work: Callable[[], R]) -> R:
    """Repeats work while it raises TransientError: ATTEMPTS times, or for as long as a `budget` block says."""
    granted = _budget.get() or RetryBudget(0)
    if granted.seconds < 0:
        return work()
    fault_times: list[float] = []

    def gives_up(state: tenacity.RetryCallState) -> bool:
        fault_times.append(state.seconds_since_start or 0)
        # Counted from the first fault, so that an upload of an hour does not use the budget up.
        waited = max(state.idle_for, fault_times[-1] - fault_times[0])
        limit = 0 if stop.requested() else max(granted.seconds, _fault(state).may_last)
        if state.attempt_number < ATTEMPTS or waited < limit:
            return False
        granted.seconds = 0
        return True

    policy = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        stop=gives_up,
        wait=_pause,
        sleep=stop.sleep,
        reraise=True,
    )
    return policy(work)


def _fault(state: tenacity.RetryCallState) -> TransientError:
    assert state.outcome
    return cast(TransientError, state.outcome.exception())


def _pause(state: tenacity.RetryCallState) -> float:
    backoff = min(0.5 * 2.0 ** min(state.attempt_number - 1, 10), LONGEST_BACKOFF)
    return min(_fault(state).retry_after, LONGEST_WAIT) + random.uniform(backoff / 2, backoff)
