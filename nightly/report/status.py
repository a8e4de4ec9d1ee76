"""What `nightly status` shows: each cell's recent nights, its current images, and what is wrong with it now."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nightly.config.lock import night_time
from nightly.config.project import Project
from nightly.plan.select import names_that_fit, project_jobs
from nightly.records.cases import explained
from nightly.records.history import History, Rule, Tag, Want
from nightly.records.kinds import Case
from nightly.records.loading import load_history
from nightly.records.queries import Latest, cell_status, latest_results, stalled_sources
from nightly.records.record import JobId, LastGood, Record, Result
from nightly.records.records import read_latest_results
from nightly.records.store import Store
from nightly.records.words import check_name, suite_lines, suites_json
from nightly.report import console
from nightly.report.problems import find_problems, next_steps
from nightly.report.terminal import remarks
from nightly.support.clock import now
from nightly.support.errors import only_warning
from nightly.support.text import duration, short_id


class ImageRow(NamedTuple):
    """One image of a cell: its newest result and its current one."""

    image: str
    newest: Latest | None
    last_good: LastGood | None
    failing: list[str]  # the checks that the current one has failed since it passed


class CellRow(NamedTuple):
    """One cell's part of the grid."""

    cell: str
    nights: dict[str, str]  # each night's status
    shown: dict[str, str]  # the same for the table, with a word such as `held` in place of a good status
    images: list[ImageRow]
    age: float | None  # of the stalest image, in seconds; None if one has never passed
    stale: bool
    paused: str | None  # at that night


class PromotedTag(NamedTuple):
    """A tag that `nightly promote` has given."""

    reference: str
    cell: str
    digest: str | None  # that it should name
    behind: bool  # it still names an image that was withdrawn or has failed


class Grid(NamedTuple):
    """The cells by the recent nights."""

    history: History
    rows: list[CellRow]
    promoted: list[PromotedTag]
    refresh: float = math.inf  # the project's `build.refresh`

    @property
    def dates(self) -> list[str]:
        """The nights that are shown."""
        return [night.lock.date for night in self.history.nights]

    @property
    def newest(self) -> list[Latest]:
        """The newest result of each image that has one."""
        return [image.newest for row in self.rows for image in row.images if image.newest]

    @property
    def ended(self) -> list[Result]:
        """The same, unless a run is still at work on it."""
        return [result for night, result in self.newest if self.status(night, [result]) != "running"]

    def status(self, night: Record, results: Sequence[Result]) -> str:
        """The one word for some of a night's results, in every view."""
        status = cell_status(results)
        if status == "cancelled" and night.is_alive(now()):
            return "running"
        is_withdrawn = status in ("built", "reused") and any(map(self.history.is_withdrawn, results))
        return "withdrawn" if is_withdrawn else status


def grid(store: Store, project: Project | None, globs: Sequence[str], count: int, max_age: float | None) -> Grid:
    """Reads the last `count` nights. Without a project, the cells are those that the nights had."""
    records, history = store.records, load_history(store, recent=count)
    newest = latest_results(history.nights)
    if not (project or newest) and records.unreadable:
        raise records.none_readable()
    jobs = _jobs_by_cell(project, list(newest), globs)
    if len(records.dates()) > count:  # a job's newest result may lie behind the nights that are shown
        newest |= read_latest_results(records, set().union(*jobs.values()) - newest.keys())
    shown = of_history(history, jobs, newest, max_age, records.case)
    if project:
        shown = shown._replace(refresh=project.config.build.refresh)
    return shown._replace(promoted=[promoted for promoted in _promoted(store, history) if promoted.cell in jobs])


def of_history(
    history: History,
    jobs: dict[str, list[JobId]],
    newest: dict[JobId, Latest],
    max_age: float | None,
    read_case: Callable[[str], Case | None],
) -> Grid:
    """The grid of these jobs, which come by cell."""
    shown = Grid(history, [], [])
    nights = [(night, night.by_cell()) for night in history.nights]
    for cell, own in jobs.items():
        images = _images(read_case, history, own, newest)
        row = CellRow(cell, {}, {}, images, _age(images), _is_stale(images, max_age), history.paused_at(cell))
        for night, results in nights:
            if cell in results:
                row.nights[night.lock.date] = status = shown.status(night, results[cell])
                row.shown[night.lock.date] = _remark(status, results[cell])
        shown.rows.append(row)
    return shown


def _jobs_by_cell(project: Project | None, recorded: list[JobId], globs: Sequence[str]) -> dict[str, list[JobId]]:
    cells, job_ids = [job_id.cell for job_id in recorded], recorded
    if project:
        cells, job_ids = [cell.name for cell in project.cells], project_jobs(project)
    chosen = names_that_fit(set(cells), globs)
    jobs: dict[str, list[JobId]] = {}
    for job_id in job_ids:
        if job_id.cell in chosen:
            jobs.setdefault(job_id.cell, []).append(job_id)
    return jobs


def _images(
    read_case: Callable[[str], Case | None], history: History, jobs: list[JobId], newest: dict[JobId, Latest]
) -> list[ImageRow]:
    goods = list(filter(None, map(history.current, jobs)))
    results = explained([good.result for good in goods], read_case)
    rows = {job_id: ImageRow(job_id.image, newest.get(job_id), None, []) for job_id in jobs}
    for good, result in zip(goods, results, strict=True):
        current = good.model_copy(update={"result": result})
        rows[result.job_id] = rows[result.job_id]._replace(last_good=current, failing=history.failing(result))
    return list(rows.values())


def _remark(status: str, results: list[Result]) -> str:
    words = dict.fromkeys(word for result in results for word in remarks(result))
    return ", ".join(words) if words and status in ("built", "reused") else status


def _age(images: list[ImageRow]) -> float | None:
    goods = [image.last_good for image in images if image.last_good and not image.last_good.has_wrong_clock]
    return max((now() - good.since).total_seconds() for good in goods) if len(goods) == len(images) else None


def _is_stale(images: list[ImageRow], max_age: float | None) -> bool:
    if max_age is None:
        return False
    age = _age(images)
    return age is None or age > max_age or bool(_stalled(images))  # new tags then name the same old wheels


def _stalled(images: list[ImageRow]) -> dict[str, str]:
    return stalled_sources(image.last_good.result for image in images if image.last_good)


def _misses_refreshes(good: LastGood, refresh: float) -> bool:
    """A refresh may fail once or be rolled back, so it takes two periods."""
    return (night_time(good.date) - night_time(good.refreshed)).total_seconds() >= 2 * refresh


def _promoted(store: Store, history: History) -> Iterator[PromotedTag]:
    def look_at(registry: str, tag: Tag, want: Want) -> PromotedTag:
        images = store.elsewhere(registry) if registry else store.images
        reference, behind = f"{images.name(tag.image)}:{tag.name}", not want.digest
        if want.lost:
            with only_warning(f"see whether {reference} has left the image that it may not have"):
                behind = images.digest(*tag) in want.lost
        return PromotedTag(reference, want.cell, want.digest, behind)

    for registry, tags in history.promoted_tags().items():
        yield from (look_at(registry, tag, want) for tag, want in tags.items() if want.rule is not Rule.NEVER)


def as_json(shown: Grid, warnings: list[str]) -> dict[str, Any]:
    """The grid as `status --json` prints it."""
    cells = []
    for row in shown.rows:
        last_good = [_good_json(image, image.last_good) for image in row.images if image.last_good]
        images = [_image_json(shown, image, image.newest) for image in row.images if image.newest]
        age = {"age_seconds": row.age, "stale": row.stale, "stalled": _stalled(row.images), "paused": row.paused}
        cells.append({"cell": row.cell, "nights": row.nights, "last_good": last_good, **age, "images": images})
    promoted = [tag._asdict() for tag in shown.promoted]
    return {"format": 1, "nights": shown.dates, "cells": cells, "promoted": promoted, "warnings": warnings}


def _good_json(image: ImageRow, good: LastGood) -> dict[str, Any]:
    facts = good.result.model_dump(include={"image", "reference", "tags", "pull", "held"})
    untested = list(map(check_name, good.result.untested))
    return {"date": good.date, "refreshed": good.refreshed, **facts, "untested": untested, "failing": image.failing}


def _image_json(shown: Grid, image: ImageRow, newest: Latest) -> dict[str, Any]:
    result = newest.result
    return {
        **result.model_dump(mode="json", include={"image", "reason", "held", "culprit"}),
        "status": shown.status(newest.night, [result]),
        "night": newest.night.lock.date,
        "cause": result.failure.cause if result.failure else None,
        "flaky": [check_name(check) for check in result.outcomes if check.flaky],
        "tests": suites_json(result),
        "withdrawn": bool(result.digest) and shown.history.is_withdrawn(result),
        "last_good": image.last_good.date if image.last_good else None,
    }


def cautions(shown: Grid) -> Iterator[str]:
    """Says what is amiss with the images that the tags name."""
    for row in shown.rows:
        if row.paused:
            yield f"{row.cell} is paused at night {row.paused}; `nightly resume --cell {row.cell}` ends that"
        for reason in _stalled(row.images).values():
            yield f"{row.cell} no longer gets new wheels: {reason}"
        for image in row.images:
            yield from _cautions_of(image, f"{image.image} in {row.cell}", shown.refresh)
    for tag in shown.promoted:
        if tag.behind:
            yield f"{tag.reference} still names an image that was withdrawn or has failed; `nightly promote` another"


def _cautions_of(image: ImageRow, where: str, refresh: float) -> Iterator[str]:
    good = image.last_good
    if not good:
        return
    if checks := ", ".join(map(check_name, good.result.untested)):
        yield f"{where} is untested: it was tagged without running {checks}"
    if image.failing:
        yield f"the tags of {where} name an image that has failed {', '.join(image.failing)} since it passed"
    if _misses_refreshes(good, refresh):
        is_undated = any(good.date not in tag for tag in good.result.dated_tags)
        mend = "; a refresh needs a new tag, so put ${{ date }} in each of its `tags`" if is_undated else ""
        yield f"{where} has not been refreshed since night {good.refreshed}{mend}"


def suites(shown: Grid) -> Iterator[str]:
    """Says which tests newly fail or are fixed in the newest results, and how many are known to fail."""
    for result in shown.ended:
        yield from (f"{result.cell} {line}" for line in suite_lines(result))


def print_grid(shown: Grid, store: Store, options: Sequence[str]) -> None:
    """Prints the grid, what is wrong with the newest results, and what to run next with these options."""
    lines = [line for row in shown.rows for line in _lines(row, shown.dates)]
    console.table(("CELL", *shown.dates, "AGE", "IMAGE", "LAST GOOD", "AGE OF DOWNLOADS", "TAG"), lines)
    promoted = [(tag.reference, tag.cell, short_id(tag.digest or "")) for tag in shown.promoted]
    console.tables({("PROMOTED", "CELL", "DIGEST"): promoted})
    problems = find_problems(shown.ended, shown.history.is_withdrawn)
    titles = ["\n  ".join([problem.title, *problem.culprit_lines]) for problem in problems]
    console.paragraphs("\n".join([*titles, *cautions(shown), *suites(shown)]))
    console.paragraphs(next_steps(shown.ended, None, store, options))


def _age_of_downloads(good: LastGood) -> float:
    """In seconds. A night's name has only its hour, so the minutes are those of the image's own age."""
    older_than_image = night_time(good.date) - night_time(good.refreshed)
    return (now() - good.since + older_than_image).total_seconds()


def _lines(row: CellRow, dates: Sequence[str]) -> Iterator[console.Row]:
    age = "unknown" if all(image.last_good for image in row.images) else "never"
    start = [
        row.cell,
        *(row.shown.get(date, "-") for date in dates),
        age if row.age is None else duration(max(0, row.age)),
    ]
    for image in row.images:
        about = ["never", "", ""]
        if good := image.last_good:
            downloads = duration(max(0, _age_of_downloads(good)))
            about = [good.date, downloads, [*good.result.tags, good.result.reference or ""][0]]
        yield [*start, image.image, *about]
        start = [""] * len(start)  # only a cell's first line has what belongs to the whole cell
