"""`nightly diff`."""

from typing import Annotated

from typer import Argument, Option

from nightly.cli import options as o
from nightly.report import console


def diff(
    old: Annotated[str | None, Argument(metavar="OLD", help="A night. Default: the last good one.")] = None,
    new: Annotated[str | None, Argument(metavar="NEW", help="A night. Default: the newest.")] = None,
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    cell: o.Cells = None,
    packages: Annotated[bool, Option("--packages", help="Compare packages, however much must be downloaded.")] = False,
    as_json: o.Json = False,
) -> None:
    """Prints what differs between two nights."""
    from nightly.report import recent
    from nightly.report.difference import choose_sides, difference, package_changes, print_difference

    space = o.workspace(config, state, registry, no_push)
    space.dates()
    before, after = choose_sides(space.store.records, recent.configured_jobs(space), old, new, cell or ())
    changes = package_changes(before, after, space.store, space.state, packages)
    found = difference(before, after, changes, space.store.records.is_withdrawn)
    if as_json:
        console.out_json(found)
    else:
        print_difference(found)
