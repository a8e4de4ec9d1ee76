"""The errors that users see, each with its exit code, and warnings.

Warnings go through `logging`: the command line prints them, and a run collects its own for its record.
"""

import contextlib
import difflib
import logging
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Literal

from nightly.support.secrets import redact

# `step` is the code's own fault; the others lie with the machine or a service.
Cause = Literal["step", "network", "memory", "disk", "timeout", "login", "builder", "input", "other"]
logger = logging.getLogger("nightly")
_collected: ContextVar[list[str]] = ContextVar("collected")


class NightlyError(Exception):
    """Something went wrong that a message explains better than a traceback."""

    exit_code = 3
    cause: Cause = "input"  # in the record of a build that it ends


class UsageError(NightlyError):
    """A wrong call or configuration."""

    exit_code = 2


class TagTaken(NightlyError):
    """A dated tag names another image, and may not be replaced."""


class LoginRefused(NightlyError):
    """A registry refused the credentials. This is not retried, since that could lock the account."""

    cause = "login"


class Unreadable(NightlyError):
    """The store has answered, and what it holds is damaged, missing or of a later format."""


class CannotRun(NightlyError):
    """This machine lacks what a command needs: an engine, a GPU, or the image's platform."""


class TransientError(NightlyError):
    """A fault that may pass, so the call is worth repeating."""

    cause = "network"

    def __init__(self, message: str, retry_after: float = 0, may_last: float = 0) -> None:
        """`retry_after` is the pause that the server asked for. The fault is retried for `may_last` seconds or more."""
        super().__init__(message)
        self.retry_after, self.may_last = retry_after, may_last


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that is spelt most like `name`, or None if none is close."""
    spellings = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), spellings, n=1)
    return spellings[matches[0]] if matches else None


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Returns the message for an unknown name, which suggests the nearest known one or lists them."""
    names = sorted(known)
    if match := nearest(name, names):
        return f"unknown {kind} {name!r}; did you mean {match!r}?"
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return f"unknown {kind} {name!r}; " + (f"choose from {listed}" if names else "none is defined")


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
def only_warning(action: str, errors: tuple[type[Exception], ...] = (NightlyError, OSError)) -> Iterator[None]:
    """Turns these errors in the block into the warning "could not ACTION"."""
    try:
        yield
    except errors as error:
        logger.warning(f"could not {action}: {error}")
