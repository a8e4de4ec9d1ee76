"""Warnings. They go through `logging`: the command line prints them, and a run collects its own for its record."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

from nightly.support.errors import NightlyError
from nightly.support.secrets import redact

logger = logging.getLogger("nightly")
_collected: ContextVar[list[str]] = ContextVar("collected")


class _Collector(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warnings = _collected.get([])
        text = redact(record.getMessage())
        if text not in warnings:
            warnings.append(text)


logger.addHandler(_Collector())


@contextlib.contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yields a list that gets each warning of the block and its threads once.

    It starts with the warnings of an enclosing block, which gets none of these in return: a bisection's trials run
    inside a night, and their warnings are not the night's.
    """
    warnings = list(_collected.get([]))
    token = _collected.set(warnings)
    try:
        yield warnings
    finally:
        _collected.reset(token)


@contextlib.contextmanager
def only_warning(action: str) -> Iterator[None]:
    """Turns a failure in the block into the warning "could not ACTION"."""
    try:
        yield
    except (NightlyError, OSError) as error:
        logger.warning(f"could not {action}: {error}")
