"""Turns the errors that end a command into a message and an exit code."""

import contextlib
import errno
import sys
from collections.abc import Iterator
from typing import NoReturn

import typer

from nightly.report import console
from nightly.support import stop
from nightly.support.errors import NightlyError


def wants_json() -> bool:
    """Whether the call has --json. The parser cannot say, since it may be what fails."""
    return "--json" in sys.argv


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Ends the program with a message, and no traceback, on any error that is not a bug."""
    try:
        yield
    except stop.Interrupted:
        _fail("interrupted", stop.exit_code())
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except NightlyError as error:
        _fail(str(error), error.exit_code)
    except OSError as error:
        advice = "; free some space, or move the state folder with --state" if error.errno == errno.ENOSPC else ""
        _fail(f"{error.filename or 'system error'}: {error.strerror or error}{advice}", NightlyError.exit_code)


def _fail(message: str, code: int) -> NoReturn:
    from nightly.report import github

    console.err("\n".join(f"error: {line}" for line in message.split("\n")))
    github.annotate(message)
    if wants_json():
        console.out_json({"format": 1, "error": console.safe(message)})
    sys.exit(code)
