"""The one retry policy."""

import random
from collections.abc import Callable
from typing import TypeVar

import tenacity

from nightly.support import stop
from nightly.support.errors import TransientError

R = TypeVar("R")

ATTEMPTS = 5
LONGEST_WAIT = 300.0


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked = error.retry_after if isinstance(error, TransientError) else 0
    backoff = 0.5 * 2.0 ** (state.attempt_number - 1)
    return min(asked, LONGEST_WAIT) + random.uniform(backoff / 2, backoff)


def retrying(work: Callable[[], R]) -> R:
    """Repeats work while it raises TransientError, a bounded number of times."""
    policy = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=_pause,
        sleep=stop.sleep,
        reraise=True,
    )
    return policy(work)
