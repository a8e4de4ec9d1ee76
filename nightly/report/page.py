"""The report: one HTML page that needs nothing from the network."""

import base64
import hashlib
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import jinja2

from nightly.config.lock import LockedSource, commit_url, compare_url
from nightly.records.record import JobId, Record, Result, cell_status
from nightly.records.records import Latest
from nightly.report import charts, problems, recent
from nightly.report.problems import Problem, find_problems
from nightly.report.recent import RECENT_NIGHTS
from nightly.support import secrets, text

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


_TEMPLATES = Path(__file__).with_name("templates")


def render(
    nights: Sequence[Record],
    title: str,
    jobs: Collection[JobId] | None = None,
    is_withdrawn: IsWithdrawn = lambda digest: False,
    warnings: Sequence[str] = (),
) -> str:
    """The page for these nights, which come oldest first. `jobs` are the configuration's, if there is one."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_clean,
    )
    environment.filters |= {
        "duration": text.duration,
        "size": text.size,
        "number": lambda value: f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}",
        "utc": _utc,
        "check_name": problems.check_name,
        "culprit_link": problems.culprit_link,
    }
    script = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    newest = recent.newest_results(nights, jobs)
    found = articles(nights[::-1], newest, is_withdrawn)
    results = [latest.result for latest in newest.values()]
    page = environment.get_template("page.html").render(
        title=title,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        marks=MARKS,
        nights=nights[::-1],
        total=len(results),
        passed=sum(result.good and not is_withdrawn(result.digest) for result in results),
        held=list(dict.fromkeys(name for result in results for name in result.held)),
        warnings=[*(nights[-1].warnings if nights else ()), *warnings],
        articles=found,
        grid=grid(nights[::-1], found),
        sources=sources(nights),
        pulls=pulls(nights, newest, is_withdrawn),
        timelines=charts.timelines(nights),
        rates=charts.cache_rates(nights),
        cached=next((builds for night in reversed(nights) if (builds := charts.cached_builds(night))), []),
        benchmarks=charts.benchmarks(nights),
    )
    return page.encode(errors="replace").decode()  # a log can hold half a surrogate pair


def _utc(time: datetime, form: str = "%Y-%m-%d %H:%M") -> str:
    return time.astimezone(UTC).strftime(form)


def _clean(value: object) -> object:
    """Runs on every value before it is escaped; what a template marked as safe is a subclass, and stays."""
    return secrets.redact(text.printable(value)) if type(value) is str else value
