"""Why work fails, and how a failure that only costs time becomes a warning."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Literal

from nightly.support.errors import NightlyError

# `step` is the code's own fault; the others lie with the machine or a service.
Cause = Literal["step", "network", "memory", "disk", "timeout", "login", "builder", "input", "other"]
Warn = Callable[[str], None]


class CannotRun(NightlyError):
    """This machine lacks what a command needs: an engine, a GPU, or the image's platform."""


@contextlib.contextmanager
def only_warning(warn: Warn, action: str) -> Iterator[None]:
    """Turns a failure in the block into the warning "could not ACTION"."""
    try:
        yield
    except (NightlyError, OSError) as error:
        warn(f"could not {action}: {error}")
