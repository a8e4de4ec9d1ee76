"""What `nightly status` shows: each cell's recent nights, its last good images, and what is wrong with it now."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nightly.config.lock import night_time
from nightly.config.project import Project
from nightly.config.template import Cell
from nightly.plan.select import choose_cells, project_jobs
from nightly.records.record import LastGood, Result, cell_status
from nightly.records.records import Latest, Records, latest_results, read_latest_results
from nightly.records.words import check_name
from nightly.report import console
from nightly.report.problems import find_problems, next_steps
from nightly.report.terminal import remarks
from nightly.support.clock import now
from nightly.support.text import duration


class ImageRow(NamedTuple):
    """One image of a cell: its newest result and its last good one."""

    image: str
    newest: Latest | None
    withdrawn: bool  # a rollback took the newest back
    last_good: LastGood | None


class CellRow(NamedTuple):
    """One cell's part of the grid."""

    cell: str
    nights: dict[str, str]  # each night's status
    shown: dict[str, str]  # the same for the table, with a word such as `held` in place of a good status
    images: list[ImageRow]
    age: float | None  # of the stalest image, in seconds; None if one has never passed
    stale: bool
    paused: str | None  # at that night


class Grid(NamedTuple):
    """The cells by the recent nights."""

    dates: list[str]
    rows: list[CellRow]
    ended: list[Result]  # the newest result of each image, unless a run is still at work on it


def grid(records: Records, project: Project | None, globs: Sequence[str], count: int, max_age: float | None) -> Grid:
    """Reads the last `count` nights. Without a project, the cells are those that the nights had."""
    nights = records.nights(count)
    newest = latest_results(nights)
    if not (project or newest) and records.unreadable:
        raise records.none_readable()
    jobs = project_jobs(project) if project else list(newest)
    cells = project.cells if project else [Cell(job_id.cell, "", {}) for job_id in jobs]
    chosen = {cell.name for cell in choose_cells(cells, globs, ())}
    jobs = [job_id for job_id in jobs if job_id.cell in chosen]
    if len(records.dates()) > count:  # a job's newest result may lie behind the nights that are shown
        newest |= read_latest_results(records, set(jobs) - newest.keys())

    standing = [good for good in records.all_last_good() if records.stands(good.result)]
    last_good = {good.result.job_id: good for good in standing}
    images: dict[str, list[ImageRow]] = {}
    ended = []
    for job_id in jobs:
        latest = newest.get(job_id)
        withdrawn = bool(latest and records.is_withdrawn(latest.result.digest))
        images.setdefault(job_id.cell, []).append(ImageRow(job_id.image, latest, withdrawn, last_good.get(job_id)))
        if latest and (latest.result.status != "cancelled" or not latest.night.is_alive(now())):
            ended.append(latest.result)

    rows, pauses = {}, records.pauses()
    for cell, own in images.items():
        age = _age(own)
        stale = max_age is not None and (age is None or age > max_age)
        rows[cell] = CellRow(cell, {}, {}, own, age, stale, pauses[cell].night if cell in pauses else None)
    for night in nights:
        for cell, results in night.by_cell().items():
            if cell in rows:
                status: str = cell_status(results)
                if status == "cancelled" and night.is_alive(now()):
                    status = "running"
                rows[cell].nights[night.lock.date] = status
                rows[cell].shown[night.lock.date] = _remark(results, records) or status
    return Grid([night.lock.date for night in nights], list(rows.values()), ended)


def _remark(results: list[Result], records: Records) -> str:
    if not all(result.good for result in results):
        return ""
    if any(records.is_withdrawn(result.digest) for result in results):
        return "withdrawn"
    return ", ".join(dict.fromkeys(word for result in results for word in remarks(result)))


def _age(images: list[ImageRow]) -> float | None:
    goods = [image.last_good for image in images if image.last_good and not image.last_good.has_wrong_clock]
    return max((now() - good.since).total_seconds() for good in goods) if len(goods) == len(images) else None


def as_json(found: Grid, warnings: list[str]) -> dict[str, Any]:
    """The grid as `status --json` prints it."""
    cells = []
    for row in found.rows:
        last_good, images = [], []
        for image in row.images:
            if image.last_good:
                facts = image.last_good.result.model_dump(include={"image", "reference", "tags", "pull", "held"})
                untested = list(map(check_name, image.last_good.result.untested))
                dates = {"date": image.last_good.date, "refreshed": image.last_good.refreshed}
                last_good.append({**dates, **facts, "untested": untested})
            if image.newest:
                images.append(_image_json(image, image.newest))
        age = {"age_seconds": row.age, "stale": row.stale, "paused": row.paused}
        cells.append({"cell": row.cell, "nights": row.nights, "last_good": last_good, **age, "images": images})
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


def print_grid(found: Grid, records: Records, options: Sequence[str]) -> None:
    """Prints the grid, what is wrong with the newest results, and what to run next with these options."""
    lines = []
    for row in found.rows:
        if row.age is not None:
            age = duration(max(0, row.age))
        else:
            age = "unknown" if all(image.last_good for image in row.images) else "never"
        start = [row.cell, *(row.shown.get(date, "-") for date in found.dates), age]
        for image in row.images:
            good = image.last_good
            names = [*good.result.tags, good.result.reference or ""] if good else [""]
            downloads = duration(max(0, (now() - night_time(good.refreshed)).total_seconds())) if good else ""
            lines.append([*start, image.image, good.date if good else "never", downloads, names[0]])
            start = [""] * len(start)  # only a cell's first line has what belongs to the whole cell
    console.table(("CELL", *found.dates, "AGE", "IMAGE", "LAST GOOD", "DOWNLOADS", "TAG"), lines)

    problems = find_problems(found.ended, records.is_withdrawn)
    titles = ["\n  ".join([problem.title, *problem.culprit_lines]) for problem in problems]
    for row in found.rows:
        if row.paused:
            titles.append(f"{row.cell} is paused at night {row.paused}; `nightly resume --cell {row.cell}` ends that")
        for image in row.images:
            if image.last_good and (checks := ", ".join(map(check_name, image.last_good.result.untested))):
                titles.append(f"{image.image} in {row.cell} is untested: it was tagged without running {checks}")
    for paragraph in filter(None, ["\n".join(titles), next_steps(found.ended, None, records, options)]):
        console.out(f"\n{paragraph}")
