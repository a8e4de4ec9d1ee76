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
    from nightly.support.files import write_atomic

    records = space.records()
    with collecting_warnings() as warnings:
        shown = records.nights(nights)
    if not shown:
        raise records.none_readable()
    write_atomic(output, render(shown, space.store.name, space.jobs, records.is_withdrawn, warnings))
    if as_json:
        console.out_json({"format": 1, "page": str(output), "nights": [night.lock.date for night in shown]})
    else:
        console.out(f"wrote {output}")
