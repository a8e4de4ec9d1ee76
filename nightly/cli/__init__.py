"""The command line: a module a command, each of which parses, calls and prints.

Commands import their machinery when they run, so that `--help` and completion stay quick.
"""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from nightly.cli import (
    bake,
    bisect,
    build,
    diff,
    doctor,
    export,
    init,
    logs,
    matrix,
    promote,
    prune,
    report,
    resolve,
    rollback,
    schema,
    show,
    status,
    verdict,
)
from nightly.cli.errors import reporting_errors, wants_json
from nightly.report import console
from nightly.support import stop
from nightly.support.errors import UsageError
from nightly.support.log import logger

app = typer.Typer(
    name="nightly",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _command, _help, _example in (
    ("init", init.init, "Write a configuration and Dockerfiles to start from.", "--github"),
    ("doctor", doctor.doctor, "Try all that a night needs from this machine.", "--registry ghcr.io/acme/ml"),
    ("matrix", matrix.matrix, "List the cells. Needs no network and no engine.", "--where os=ubuntu24.04"),
    ("resolve", resolve.resolve, "Freeze sources and bases into a lock.", "--ref pytorch=v2.14.1 -o lock.json"),
    ("plan", build.plan, "Say what `build` would do and why, and change nothing.", "--changed-since origin/main"),
    ("build", build.build, "Run the night: resolve, build, check and tag.", "--night 26122505 --cell 'base-*'"),
    ("verdict", verdict.verdict, "Judge a night that several jobs built.", "--lock lock.json"),
    ("status", status.status, "Show cells by recent nights, and their last good images.", "--max-age 36h"),
    ("logs", logs.logs, "Print a cell's logs.", "base-cuda13.2.1-ubuntu24.04 --failed-step"),
    ("show", show.show, "List what is in a cell's images: commits, packages, checks.", "base-cuda13.2.1-ubuntu24.04"),
    ("export", export.export, "Copy a folder out of an image.", "base-cuda13.2.1-ubuntu24.04 --path /wheels -o dist"),
    ("diff", diff.diff, "Compare two nights.", "26122405 26122505"),
    ("bisect", bisect.bisect, "Find the upstream commit that broke a cell.", "--cell base-cuda13.2.1-ubuntu24.04"),
    ("report", report.report, "Write recent nights as one HTML page.", "-o site/index.html"),
    ("rollback", rollback.rollback, "Take a cell's newest images back.", "--cell 'base-*'"),
    ("promote", promote.promote, "Tag or copy a night's images.", "--night 26122505 --tag '${{ cell }}-stable'"),
    ("prune", prune.prune, "List old images, caches, records and logs; delete them with --yes.", "--keep-last 7"),
    ("bake", bake.bake, "Print the plan as a `docker buildx bake` file.", "> docker-bake.json"),
    ("schema", schema.schema, "Print the configuration's JSON Schema.", "> nightly.schema.json"),
):
    app.command(_name, help=_help, short_help=_help, epilog=f"\b\nExample:\n  nightly {_name} {_example}")(_command)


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
    """Runs the command that the arguments name, and exits with its code."""
    gc.set_threshold(50_000)  # at the default, a tenth of a short command goes to collecting during imports
    atexit.register(gc.freeze)  # and as much again to collecting at the exit
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    stop.handle_signals()
    logger.addHandler(console.warnings)
    with reporting_errors():
        if sys.argv[1:2] and sys.argv[1].partition("=")[0] in ("-c", "--config", "--state", "--registry", "--json"):
            raise UsageError(f"options follow the command, as in `nightly build {sys.argv[1]} ...`")
        # On its own, the parser prints a wrong call's usage and exits, which would leave --json without its document.
        sys.exit(app(prog_name="nightly", standalone_mode=not wants_json()))
