"""What `nightly status` shows: each cell's recent nights, its last good images, and what is wrong with it now."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nightly.config.project import Project
from nightly.config.template import Cell
from nightly.plan.select import choose_cells, project_jobs
from nightly.records.record import JobId, LastGood, Result, cell_status
from nightly.records.records import Latest, Records, latest_results, read_latest_results
from nightly.report import console, recent, terminal
from nightly.report.problems import Problem, check_name, find_problems
from nightly.support.clock import now
from nightly.support.text import duration


@dataclass(frozen=True)
class ImageRow:
    """One image of a cell: its newest result and its last good one."""

    image: str
    newest: Latest | None
    withdrawn: bool  # a rollback took the newest back
    last_good: LastGood | None


@dataclass(frozen=True)
class CellRow:
    """One cell's part of the grid."""

    cell: str
    nights: dict[str, str]  # each night's status
    remarks: dict[str, str]  # by night, `held` or `withdrawn`, which the table shows in place of a good status
    images: list[ImageRow]
    age: float | None  # of the stalest image, in seconds; None if one has never passed
    stale: bool


@dataclass(frozen=True)
class Grid:
    """The cells by the recent nights."""

    dates: list[str]
    rows: list[CellRow]
    ended: list[Result]  # the newest result of each image, unless a run is still at work on it
    problems: list[Problem]


def grid(records: Records, project: Project | None, globs: Sequence[str], count: int, max_age: float | None) -> Grid:
    """Reads the last `count` nights. Without a project, the cells are those that the nights had."""
    nights = records.nights(count)
    newest = latest_results(nights)
    if not (project or newest) and records.unreadable:
        raise recent.none_readable(records)
    jobs = project_jobs(project) if project else list(newest)
    cells = project.cells if project else [Cell(job_id.cell, "", {}) for job_id in jobs]
    chosen = {cell.name for cell in choose_cells(cells, globs, ())}
    jobs = [job_id for job_id in jobs if job_id.cell in chosen]
    if len(records.dates()) > count:
        newest |= read_latest_results(records, set(jobs) - newest.keys())
    last_good = {good.result.job_id: good for good in records.all_last_good()}

    images: dict[str, list[ImageRow]] = {}
    for job_id in jobs:
        images.setdefault(job_id.cell, []).append(_image_row(job_id, newest.get(job_id), last_good, records))
    by_date = {night.lock.date: night.by_cell() for night in nights}
    running = {night.lock.date for night in nights if night.is_alive(now())}
    rows = []
    for cell, own in images.items():
        results = {date: night[cell] for date, night in by_date.items() if cell in night}
        statuses: dict[str, str] = {date: cell_status(found) for date, found in results.items()}
        statuses |= {date: "running" for date in running if statuses.get(date) == "cancelled"}
        remarks = {date: remark for date, found in results.items() if (remark := _remark(found, records))}
        age = _age(own)
        rows.append(CellRow(cell, statuses, remarks, own, age, max_age is not None and (age is None or age > max_age)))
    known = [newest[job_id] for job_id in jobs if job_id in newest]
    ended = [result for night, result in known if result.status != "cancelled" or not night.is_alive(now())]
    return Grid(list(by_date), rows, ended, find_problems(ended, records.is_withdrawn))


def _image_row(job_id: JobId, newest: Latest | None, last_good: dict[JobId, LastGood], records: Records) -> ImageRow:
    good = last_good.get(job_id)
    return ImageRow(
        job_id.image,
        newest,
        withdrawn=bool(newest and records.is_withdrawn(newest.result.digest)),
        last_good=good if good and not records.is_withdrawn(good.result.digest) else None,
    )


def _remark(results: list[Result], records: Records) -> str:
    if not all(result.good for result in results):
        return ""
    if any(records.is_withdrawn(result.digest) for result in results):
        return "withdrawn"
    return "held" if any(result.held for result in results) else ""


def _age(images: list[ImageRow]) -> float | None:
    goods = [image.last_good for image in images if image.last_good and not image.last_good.has_wrong_clock]
    return max((now() - good.since).total_seconds() for good in goods) if len(goods) == len(images) else None


def as_json(found: Grid, warnings: list[str]) -> dict[str, Any]:
    """The grid as `status --json` prints it."""
    cells = [
        {
            "cell": row.cell,
            "nights": row.nights,
            "last_good": [
                {"date": good.date, **good.result.model_dump(include={"image", "reference", "tags", "pull", "held"})}
                for image in row.images
                if (good := image.last_good)
            ],
            "age_seconds": row.age,
            "stale": row.stale,
            "images": [_image_json(image, image.newest) for image in row.images if image.newest],
        }
        for row in found.rows
    ]
    return {"format": 1, "nights": found.dates, "cells": cells, "warnings": warnings}


def _image_json(image: ImageRow, newest: Latest) -> dict[str, Any]:
    result = newest.result
    return {
        **result.model_dump(mode="json", include={"image", "status", "reason", "held", "culprit"}),
        "night": newest.night.lock.date,
        "cause": result.failure.cause if result.failure else None,
        "flaky": [check_name(check) for check in result.outcomes if check.flaky],
        "withdrawn": image.withdrawn,
        "last_good": image.last_good.date if image.last_good else None,
    }


def print_grid(found: Grid) -> None:
    """Prints the grid as a table, and under it what is wrong with the newest results."""
    header = ("CELL", *found.dates, "AGE", "IMAGE", "LAST GOOD", "TAG")
    console.table(header, (line for row in found.rows for line in _lines(row, found.dates)))
    if found.problems:
        console.out("\n" + "\n".join(terminal.problem_text(problem, in_full=False) for problem in found.problems))


def _lines(row: CellRow, dates: list[str]) -> Iterator[list[str]]:
    """A line for each image. The first also has what belongs to the whole cell."""
    statuses = [row.remarks.get(date) or row.nights.get(date, "-") for date in dates]
    if row.age is not None:
        age = duration(max(0, row.age))
    else:
        age = "unknown" if all(image.last_good for image in row.images) else "never"
    start = [row.cell, *statuses, age]
    for image in row.images:
        if good := image.last_good:
            yield [*start, image.image, good.date, (*good.result.tags, good.result.reference or "")[0]]
        else:
            yield [*start, image.image, "never", ""]
        start = [""] * len(start)
