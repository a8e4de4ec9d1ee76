"""The tables of the report page: what is wrong, the grid, the sources and what to pull."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nightly.config.links import commit_url, compare_url
from nightly.config.lock import LockedSource
from nightly.report.problems import Problem, find_problems
from nightly.report.recent import RECENT_NIGHTS
from nightly.store.history import Latest
from nightly.store.record import JobId, Record, Result, cell_status
from nightly.support import secrets

IsWithdrawn = Callable[[str | None], bool]  # takes a digest

# Months of broken nights must still make a page that a phone can load.
RECENT_EXCERPT = 8000
OLD_EXCERPT = 1000


class Mark(NamedTuple):
    """A sign and its meaning, so that colour never speaks alone."""

    sign: str
    meaning: str


MARKS = {
    "built": Mark("✓", "built"),
    "reused": Mark("=", "reused"),
    "warned": Mark("!", "passed, with a warning"),
    "held": Mark("H", "passed on a held source"),
    "failed": Mark("✕", "failed to build"),
    "rejected": Mark("▼", "rejected by a check"),
    "withdrawn": Mark("↶", "withdrawn by a rollback"),
    "blocked": Mark("⊘", "blocked"),
    "cancelled": Mark("…", "not finished"),
}


class Article(NamedTuple):
    """A problem as the page shows it, under an anchor that the grid links to."""

    anchor: str
    night: Record
    problem: Problem
    is_current: bool  # no later night has a result for these images


class Square(NamedTuple):
    """One cell in one night."""

    mark: str
    anchor: str | None


class SourceRow(NamedTuple):
    """A source of the newest night, beside its state in the night before."""

    name: str
    source: LockedSource
    url: str | None
    before: LockedSource | None
    compare: str | None


class Pull(NamedTuple):
    """A job's newest good image, and the command that fetches it."""

    result: Result
    night: Record
    command: str
    is_newest: bool  # no later result has failed or been withdrawn


def articles(nights: Sequence[Record], newest: Mapping[JobId, Latest], is_withdrawn: IsWithdrawn) -> list[Article]:
    """The problems of these nights, which come newest first. Within a night the current and the worst come first."""
    found: list[Article] = []
    current = {(night.lock.date, job_id) for job_id, (night, _) in newest.items()}
    for age, night in enumerate(nights):
        for is_current in (True, False):
            results = (result for result in night.images if ((night.lock.date, result.job_id) in current) == is_current)
            limit = RECENT_EXCERPT if is_current or age < RECENT_NIGHTS else OLD_EXCERPT
            for problem in find_problems(results, is_withdrawn):
                shown = replace(problem, excerpt=_tail(problem.excerpt, limit))
                found.append(Article(f"n{night.lock.date}-{len(found)}", night, shown, is_current))
    return found


def _tail(excerpt: str, limit: int) -> str:
    # Masked before it is cut, or half of a secret would get through.
    excerpt = secrets.redact(excerpt).strip("\n")
    return excerpt if len(excerpt) <= limit else "… " + excerpt[-limit:]


def grid(nights: Sequence[Record], shown: Sequence[Article]) -> dict[str, list[Square | None]]:
    """A row for each cell, with None where a night did not have it."""
    mildest_first = sorted(shown, key=lambda article: article.problem.rank)[::-1]
    worst = {(article.night.lock.date, cell): article for article in mildest_first for cell in article.problem.cells}
    rows: dict[str, list[Square | None]] = {}
    for column, night in enumerate(nights):
        for cell, results in night.by_cell().items():
            article = worst.get((night.lock.date, cell))
            mark: str = cell_status(results)
            if mark not in MARKS:
                mark = "cancelled"
            elif mark in ("built", "reused") and article:
                mark = article.problem.severity
            rows.setdefault(cell, [None] * len(nights))[column] = Square(mark, article.anchor if article else None)
    return dict(sorted(rows.items()))


def sources(nights: Sequence[Record]) -> list[SourceRow]:
    """The newest night's sources, each against the night before. The nights come oldest first."""
    earlier = nights[-2].lock.sources if len(nights) > 1 else {}
    rows = []
    for name, source in nights[-1].lock.sources.items() if nights else ():
        before = earlier.get(name)
        compare = compare_url(before, source) if before else None
        rows.append(SourceRow(name, source, commit_url(source), before, compare))
    return rows


def pulls(nights: Sequence[Record], newest: Mapping[JobId, Latest], is_withdrawn: IsWithdrawn) -> dict[str, list[Pull]]:
    """For each cell, its newest good images that were not withdrawn, by a name that will not move."""
    found: dict[JobId, Pull] = {}
    for night in reversed(nights):
        for result in night.images:
            if result.good and result.job_id not in found and not is_withdrawn(result.digest):
                dated = [tag for tag in result.tags if tag not in result.moving_tags]
                if name := next(filter(None, [*dated, result.reference, *result.tags]), None):
                    is_newest = result.job_id in newest and newest[result.job_id].night is night
                    found[result.job_id] = Pull(result, night, shlex.join(["docker", "pull", name]), is_newest)
    cells: dict[str, list[Pull]] = {}
    for job_id in sorted(found):
        cells.setdefault(job_id.cell, []).append(found[job_id])
    return cells
