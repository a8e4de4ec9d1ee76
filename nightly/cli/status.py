from typing import Annotated

from typer import Exit, Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError, collecting_warnings


@o.command(example="--max-age 36h")
def status(
    space: o.Space,
    *,
    cell: o.Cells = None,
    nights: o.NightCount = 7,
    max_age: Annotated[str | None, Option(metavar="DURATION", help="Exit 1 if a last good image is older.")] = None,
    as_json: o.Json = False,
) -> None:
    """Show cells by recent nights, and their last good images."""
    from nightly.config.values import parse_duration
    from nightly.report import status as view

    try:
        limit = parse_duration(max_age) if max_age else None
    except ValueError as error:
        raise UsageError(f"--max-age: {error}") from None
    space.store.set_clock()
    project = space.project if space.has_project else None
    if not project:  # a project's cells are worth showing without a night
        space.records()
    with collecting_warnings() as warnings:
        grid = view.grid(space.store, project, cell or (), nights, limit)
    if as_json:
        console.out_json(view.as_json(grid, warnings))
    else:
        view.print_grid(grid, space.store, o.same_workspace(space, space.store.scope))
    stale = [row.cell for row in grid.rows if row.stale]
    if stale:
        console.err(f"no good image within {max_age}: {', '.join(stale)}")
        raise Exit(1)
