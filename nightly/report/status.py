"""The grid of `nightly status`: each cell's recent nights, and its last good images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nightly.config.project import Project
from nightly.config.template import Cell
from nightly.plan.select import choose_cells
from nightly.report import console
from nightly.store.record import JobId, LastGood, cell_status, now
from nightly.store.records import Records
from nightly.support.text import duration


@dataclass(frozen=True)
class CellRow:
    """One cell's line of the grid."""

    cell: str
    nights: dict[str, str]  # each night's status
    last_good: list[LastGood]
    age: float | None  # of the stalest image, in seconds; None if one has never passed
    stale: bool


@dataclass(frozen=True)
class Grid:
    """The cells by the recent nights."""

    dates: list[str]
    rows: list[CellRow]


def grid(records: Records, project: Project | None, globs: Sequence[str], count: int, max_age: float | None) -> Grid:
    """Reads the last `count` nights. Without a project, the cells are those that the nights had."""
    nights = records.nights(count)
    recent = {night.lock.date: night.by_cell() for night in nights}
    running = {night.lock.date for night in nights if night.is_alive(now())}
    last_good = {good.result.job_id: good for good in records.all_last_good()}
    if project:
        cells = project.cells
        images = {cell.name: list(project.images_of(cell)) for cell in cells}
    else:
        images = {name: [r.image for r in results] for night in recent.values() for name, results in night.items()}
        cells = [Cell(name, "", {}) for name in images]
    rows = []
    for name in dict.fromkeys(cell.name for cell in choose_cells(cells, globs, ()) if images[cell.name]):
        goods = [good for image in images[name] if (good := last_good.get(JobId(name, image)))]
        known = len(goods) == len(images[name]) and not any(good.has_wrong_clock for good in goods)
        age = max((now() - good.since).total_seconds() for good in goods) if known else None
        statuses: dict[str, str] = {date: cell_status(night[name]) for date, night in recent.items() if name in night}
        statuses |= {date: "running" for date in running if statuses.get(date) == "cancelled"}
        rows.append(CellRow(name, statuses, goods, age, max_age is not None and (age is None or age > max_age)))
    return Grid(list(recent), rows)


def as_json(found: Grid) -> dict[str, Any]:
    """The grid as `status --json` prints it."""
    cells = [
        {
            "cell": row.cell,
            "nights": row.nights,
            "last_good": [
                {"date": good.date, **good.result.model_dump(include={"image", "reference", "tags"})}
                for good in row.last_good
            ],
            "age_seconds": row.age,
            "stale": row.stale,
        }
        for row in found.rows
    ]
    return {"format": 1, "nights": found.dates, "cells": cells}


def print_grid(found: Grid) -> None:
    """Prints the grid as a table."""
    console.table(("CELL", *found.dates, "AGE", "LAST GOOD"), (_line(row, found.dates) for row in found.rows))


def _line(row: CellRow, dates: list[str]) -> tuple[str, ...]:
    statuses = (row.nights.get(date, "-") for date in dates)
    if row.age is None:
        return row.cell, *statuses, "unknown" if any(good.has_wrong_clock for good in row.last_good) else "never", ""
    # The cell's stalest image; of equally old ones the last, which the others only serve.
    stalest = min(reversed(row.last_good), key=lambda good: good.date).result
    return row.cell, *statuses, duration(max(0, row.age)), (*stalest.tags, stalest.reference or "")[0]
