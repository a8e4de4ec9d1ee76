"""`nightly status`."""

from typing import Annotated

import typer
from typer import Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError
from nightly.support.log import collecting_warnings


def status(
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    scope: o.Scope = None,
    cell: o.Cells = None,
    nights: Annotated[int, Option(min=1, metavar="N", help="How many nights to show.")] = 7,
    max_age: Annotated[str | None, Option(metavar="DURATION", help="Exit 1 if a last good image is older.")] = None,
    as_json: o.Json = False,
) -> None:
    """Prints each cell's recent nights and last good images, and what is wrong now."""
    from nightly.cli.outcome import same_workspace
    from nightly.config.values import parse_duration
    from nightly.report import status as view
    from nightly.report.problems import next_steps, steps_text

    try:
        limit = parse_duration(max_age) if max_age else None
    except ValueError as error:
        raise UsageError(f"--max-age: {error}") from None
    space = o.workspace(config, state, registry, no_push, scope)
    space.store.set_clock()
    project = space.project if space.has_project else None
    if not project:
        space.dates()
    with collecting_warnings() as warnings:
        grid = view.grid(space.store.records, project, cell or (), nights, limit)
    if as_json:
        console.out_json(view.as_json(grid, warnings))
    else:
        view.print_grid(grid)
        if steps := next_steps(grid.ended, None, space.store.records, same_workspace(space)):
            console.out(f"\n{steps_text(steps)}")
    if stale := [row.cell for row in grid.rows if row.stale]:
        console.err(f"no good image within {max_age}: {', '.join(stale)}")
    raise typer.Exit(int(bool(stale)))
