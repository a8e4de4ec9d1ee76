from pathlib import Path
from typing import Annotated

from typer import Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import collecting_warnings


@o.command(example="-o site/index.html")
def report(
    space: o.Space,
    *,
    nights: o.NightCount = 90,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The page.")] = Path("report.html"),
    as_json: o.Json = False,
) -> None:
    """Write recent nights as one HTML page."""
    from nightly.report.page import render
    from nightly.report.status import grid
    from nightly.support.files import write_atomic

    records = space.records()
    space.store.set_clock()
    with collecting_warnings() as warnings:
        shown = grid(space.store, space.project if space.has_project else None, (), nights, None)
    if not shown.dates:
        raise records.none_readable()
    write_atomic(output, render(shown, space.store.name, warnings))
    if as_json:
        console.out_json({"format": 1, "page": str(output), "nights": shown.dates})
    else:
        console.out(f"wrote {output}")
