"""The command line: a module a command, each of which parses, calls and prints.

Commands import their machinery when they run, so that `--help` and completion stay quick.
"""

import atexit
import errno
import gc
import importlib
import io
import pkgutil
import sys
from typing import Annotated, NoReturn

import typer

from nightly.cli.options import app
from nightly.report import console
from nightly.support import stop
from nightly.support.errors import NightlyError, UsageError, logger

# A module adds its command to `app` when it is imported.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"nightly.cli.{_module.name}")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        console.out(f"nightly {version('nightly')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Turn moving upstream git heads into tested, dated container images."""


def main() -> None:
    """Runs the command that the arguments name, and exits with its code. Only a bug ends in a traceback."""
    gc.set_threshold(50_000)  # at the default, a tenth of a short command goes to collecting during imports
    atexit.register(gc.freeze)  # and as much again to collecting at the exit
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    stop.handle_signals()
    logger.addHandler(console.warnings)
    try:
        if sys.argv[1:2] and sys.argv[1].partition("=")[0] in ("-c", "--config", "--state", "--registry", "--json"):
            raise UsageError(f"options follow the command, as in `nightly build {sys.argv[1]} ...`")
        # On its own, the parser prints a wrong call's usage and exits, which would leave --json without its document.
        sys.exit(app(prog_name="nightly", standalone_mode="--json" not in sys.argv))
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
    for line in message.split("\n"):
        console.err(f"error: {line}")
    console.annotate("error", message)
    if "--json" in sys.argv:  # the parser cannot say, since it may be what failed
        console.out_json({"format": 1, "error": console.safe(message)})
    sys.exit(code)
