from typing import Annotated

from typer import Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError


@o.command(example="base-cuda13.2.1-ubuntu24.04 --failed-step")
def logs(
    space: o.Space,
    *,
    cell: o.Cell = None,
    night: Annotated[str | None, Option(metavar="DATE", help="Default: the newest that has the cell.")] = None,
    image: o.Image = None,
    failed_step: Annotated[bool, Option("--failed-step", help="Only the step or check that failed.")] = False,
    follow: Annotated[bool, Option("-f", "--follow", help="Go on printing until the run ends.")] = False,
    as_json: o.Json = False,
) -> None:
    """Print a cell's logs."""
    from nightly.report.logs import CellLogs, print_logs

    if follow and (failed_step or as_json):
        raise UsageError("--follow goes with neither --failed-step nor --json")
    cell, records = space.cell(cell), space.records()
    cell_logs = CellLogs(records, records.night_with(cell, image, night)[0], cell, image)
    if follow and cell_logs.night.running:
        cell_logs.follow(space.state)
        return
    found = cell_logs.read(failed_only=failed_step)
    if as_json:
        console.out_json([{"title": log.title, "text": "".join(log.lines)} for log in found])
    elif found:
        print_logs(found)
    else:
        what = "failed" if failed_step else "was built or checked"
        console.err(f"nothing {what} for {cell} in night {cell_logs.night.lock.date}")
