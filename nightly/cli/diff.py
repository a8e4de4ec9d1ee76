from typing import Annotated

from typer import Argument

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError


def diff(
    old: Annotated[str | None, Argument(metavar="OLD", help="A night. Default: the last good one.")] = None,
    new: Annotated[str | None, Argument(metavar="NEW", help="A night. Default: the newest.")] = None,
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    as_json: o.Json = False,
) -> None:
    from nightly.report.difference import difference, print_difference

    space = o.workspace(config, state, registry, no_push)
    records, dates = space.store.records, space.dates()
    if not old:
        if len(dates) < 2:
            raise UsageError(f"only night {dates[0]} is recorded, so there is nothing to compare")
        good = (date for date in reversed(dates[:-1]) if all(result.good for result in records.night(date).images))
        if not (old := next(good, None)):
            old = dates[-2]
            console.err("no earlier night passed in every cell; comparing with the one before")
    found = difference(records.night(old), records.night(new or dates[-1]))
    if as_json:
        console.out_json(found)
    else:
        print_difference(found)
