"""`nightly logs`."""

from typing import Annotated

from typer import Argument, Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError


def logs(
    cell: Annotated[str, Argument(metavar="CELL")],
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    scope: o.Scope = None,
    night: Annotated[str | None, Option(metavar="DATE", help="Default: the newest that has the cell.")] = None,
    image: Annotated[str | None, Option(metavar="NAME", help="Only this image.")] = None,
    failed_step: Annotated[bool, Option("--failed-step", help="Only the step or check that failed.")] = False,
    follow: Annotated[bool, Option("-f", "--follow", help="Go on printing until the run ends.")] = False,
    as_json: o.Json = False,
) -> None:
    """Prints or follows the logs of one cell."""
    from nightly.report.logs import CellLogs, print_logs

    if follow and (failed_step or as_json):
        raise UsageError("--follow goes with neither --failed-step nor --json")
    space = o.workspace(config, state, registry, no_push, scope)
    if not night:
        space.dates()
    cell_logs = CellLogs.find(space.store.records, cell, image, night)
    if follow and cell_logs.night.running:
        cell_logs.follow(space.state)
    elif as_json:
        console.out_json([{"title": log.title, "text": "".join(log.lines)} for log in cell_logs.read(failed_step)])
    elif found := cell_logs.read(failed_step):
        print_logs(found)
    else:
        what = "failed" if failed_step else "was built or checked"
        console.err(f"nothing {what} for {cell} in night {cell_logs.night.lock.date}")
