from pathlib import Path
from typing import Annotated

from typer import Option

from nightly.cli import options as o
from nightly.report import console


def report(
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    scope: o.Scope = None,
    nights: Annotated[int, Option(min=1, metavar="N", help="How many nights to show.")] = 90,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The page.")] = Path("report.html"),
    as_json: o.Json = False,
) -> None:
    from nightly.report.page import render
    from nightly.support.files import write_atomic

    space = o.workspace(config, state, registry, no_push, scope)
    dates = space.dates()[-nights:]
    write_atomic(output, render(space.store.records.nights(nights), space.store.name))
    if as_json:
        console.out_json({"format": 1, "page": str(output), "nights": dates})
    else:
        console.out(f"wrote {output}")
