from typing import Annotated, Any

import typer
from typer import Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.errors import UsageError
from nightly.support.text import duration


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
    from nightly.cli.workspace import Workspace
    from nightly.config.template import Cell
    from nightly.config.values import parse_duration
    from nightly.plan.select import choose_cells
    from nightly.run.retention import is_alive
    from nightly.store.record import cell_status, now

    try:
        limit = parse_duration(max_age) if max_age else None
    except ValueError as error:
        raise UsageError(f"--max-age: {error}") from None
    space = Workspace(config, state, registry, no_push, scope)
    if not space.has_project:
        space.dates()
    records = space.store.records.nights(nights)
    recent = {night.lock.date: night.by_cell() for night in records}
    running = {night.lock.date for night in records if is_alive(night, now())}
    last_good = {good.result.place: good for good in space.store.records.all_last_good()}
    if space.has_project:
        cells = space.project.cells
        images = {cell.name: list(space.project.images_of(cell)) for cell in cells}
    else:
        images = {name: [r.image for r in results] for night in recent.values() for name, results in night.items()}
        cells = [Cell(name, "", {}) for name in images]

    rows: list[dict[str, Any]] = []
    for name in dict.fromkeys(chosen.name for chosen in choose_cells(cells, cell or (), ()) if images[chosen.name]):
        goods = [good for image in images[name] if (good := last_good.get((name, image)))]
        age = max((now() - good.since).total_seconds() for good in goods) if len(goods) == len(images[name]) else None
        statuses = {date: cell_status(night[name]) for date, night in recent.items() if name in night}
        rows.append(
            {
                "cell": name,
                "nights": {
                    date: "running" if date in running and status == "cancelled" else status
                    for date, status in statuses.items()
                },
                "last_good": [
                    {"date": g.date, **g.result.model_dump(include={"image", "reference", "tags"})} for g in goods
                ],
                "age_seconds": age,
                "stale": limit is not None and (age is None or age > limit),
            }
        )
    if as_json:
        console.out_json({"format": 1, "nights": list(recent), "cells": rows})
    else:
        console.table(("CELL", *recent, "AGE", "LAST GOOD"), (_line(row, list(recent)) for row in rows))
    stale = [row["cell"] for row in rows if row["stale"]]
    if stale:
        console.err(f"no good image within {max_age}: {', '.join(stale)}")
    raise typer.Exit(int(bool(stale)))


def _line(row: dict[str, Any], dates: list[str]) -> tuple[str, ...]:
    statuses = (row["nights"].get(date, "-") for date in dates)
    if row["age_seconds"] is None:
        return row["cell"], *statuses, "never", ""
    # The cell's stalest image; of equally old ones the last, which the others only serve.
    good = min(reversed(row["last_good"]), key=lambda good: good["date"])
    return row["cell"], *statuses, duration(max(0, row["age_seconds"])), (*good["tags"], good["reference"])[0]
