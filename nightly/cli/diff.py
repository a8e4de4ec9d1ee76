from typing import Annotated

from typer import Argument, Option

from nightly.cli import options as o
from nightly.report import console


@o.command(example="26122405 26122505", without=["scope"])
def diff(
    space: o.Space,
    *,
    old: Annotated[str | None, Argument(metavar="OLD", help="A night. Default: the last good one.")] = None,
    new: Annotated[str | None, Argument(metavar="NEW", help="A night. Default: the newest.")] = None,
    cell: o.Cells = None,
    packages: Annotated[bool, Option("--packages", help="Compare packages, however much must be downloaded.")] = False,
    as_json: o.Json = False,
) -> None:
    """Compare two nights."""
    from nightly.report.difference import difference, package_changes, print_difference
    from nightly.report.sides import choose_sides

    history = space.history()
    before, after = choose_sides(space, history, old, new, cell or ())
    changes = package_changes(before, after, space, at_any_size=packages)
    found = difference(before, after, changes, history.is_withdrawn)
    if as_json:
        console.out_json(found)
    else:
        print_difference(found)
