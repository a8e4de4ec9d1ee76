"""The time. Machines that share a registry must agree on it, so a wrong clock gives way to the registry's."""

from contextvars import ContextVar
from datetime import UTC, datetime, timedelta

from nightly.support.errors import logger
from nightly.support.text import duration

TOLERANCE = timedelta(minutes=1)
_correction = ContextVar("correction", default=timedelta())


def system_time() -> datetime:
    """What this machine's clock says."""
    return datetime.now(UTC)


def now() -> datetime:
    """The present time, in UTC."""
    return system_time() + _correction.get()


def follow(registry_time: datetime) -> None:
    """Corrects `now` in this thread and those that it starts, if the registry's time is far from it."""
    behind = registry_time - now()
    if abs(behind) > TOLERANCE:
        _correction.set(_correction.get() + behind)
        logger.warning(
            f"this machine's clock is {duration(abs(behind).total_seconds())} "
            f"{'behind' if behind > timedelta() else 'ahead of'} the registry's, so the registry's time is used; "
            "set the clock that is wrong"
        )
