from typing import Annotated

from typer import Argument, Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError, unknown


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
    from nightly.report import logs as reader

    if follow and (failed_step or as_json):
        raise UsageError("--follow goes with neither --failed-step nor --json")
    space = o.workspace(config, state, registry, no_push, scope)
    records = space.store.records
    known: set[str] = set()
    for date in [night] if night else reversed(space.dates()):
        record = records.night(date)
        known |= record.by_cell().keys()
        if cell in known:
            break
    else:
        raise UsageError(unknown("cell", cell, known))
    if image not in (None, *(names := [result.image for result in record.by_cell()[cell]])):
        raise UsageError("--image: " + unknown("image", image or "", names))
    if follow and record.running:
        if space.state.is_held():
            return reader.follow(space.state.night_logs(records.scope, date), record, cell, image, space.state.is_held)
        console.err("the night runs on another machine; its logs come as each image ends")
        return reader.follow_records(records, date, cell, image)
    found = [
        log
        for r in record.by_cell()[cell]
        if image in (None, r.image)
        for log in reader.logs_of(r, records, failed_step)
    ]
    if as_json:
        return console.out_json([{"title": title, "text": "".join(lines)} for title, lines in found])
    if not found:
        console.err(f"nothing {'failed' if failed_step else 'was built or checked'} for {cell} in night {date}")
    return reader.print_logs(found)
