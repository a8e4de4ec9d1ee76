"""The report: one HTML page that needs nothing from the network. Here is its data, and `templates/` has its looks."""

import base64
import hashlib
import math
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import jinja2

from nightly.config.lock import commit_url, compare_url
from nightly.records.record import JobId, Record, Result, Span, cell_status
from nightly.records.records import RECENT_NIGHTS, Latest, newest_results
from nightly.records.words import check_name
from nightly.report.problems import IsWithdrawn, Problem, culprit_link, find_problems
from nightly.support import secrets, text

_TEMPLATES = Path(__file__).with_name("templates")
_WIDTH, _HEIGHT, _MARGIN = 300, 80, 6  # of a plot
# Months of broken nights must still make a page that a phone can load.
_RECENT_EXCERPT = 8000
_OLD_EXCERPT = 1000

# A sign and its meaning, so that colour never speaks alone.
_MARKS = {
    "built": ("✓", "built"),
    "reused": ("=", "reused"),
    "warned": ("!", "passed, with a warning"),
    "held": ("H", "passed on a held source"),
    "failed": ("✕", "failed to build"),
    "rejected": ("▼", "rejected by a check"),
    "withdrawn": ("↶", "withdrawn by a rollback"),
    "paused": ("‖", "paused by a rollback, with nothing new"),
    "blocked": ("⊘", "blocked"),
    "cancelled": ("…", "not finished"),
}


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
    for function in (text.duration, text.size, check_name, commit_url, compare_url, culprit_link):
        environment.filters[function.__name__] = function
    environment.filters["number"] = lambda value: f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    environment.filters["utc"] = lambda time, form="%Y-%m-%d %H:%M": time.astimezone(UTC).strftime(form)
    script = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    newest_first = nights[::-1]
    newest = newest_results(nights, jobs)
    articles = _articles(newest_first, newest, is_withdrawn)
    results = [latest.result for latest in newest.values()]
    page = environment.get_template("page.html").render(
        title=title,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        marks=_MARKS,
        nights=newest_first,
        total=len(results),
        passed=sum(result.good and not is_withdrawn(result.digest) for result in results),
        held=list(dict.fromkeys(name for result in results for name in result.held)),
        warnings=[*(nights[-1].warnings if nights else ()), *warnings],
        articles=articles,
        grid=_grid(newest_first, articles),
        pulls=_pulls(newest_first, newest, is_withdrawn),
        timelines=list(islice(filter(None, map(_timeline, newest_first)), RECENT_NIGHTS)),
        rates=_cache_plots(nights),
        cached=next(filter(None, map(_cached_builds, newest_first)), []),
        benchmarks=benchmark_plots(nights),
    )
    return page.encode(errors="replace").decode()  # a log can hold half a surrogate pair


def _clean(value: object) -> object:
    """Runs on every value before it is escaped; what a template marked as safe is a subclass, and stays."""
    return secrets.redact(text.printable(value)) if type(value) is str else value


class Article(NamedTuple):
    """A problem as the page shows it, under an anchor that the grid links to."""

    anchor: str
    night: Record
    problem: Problem
    is_current: bool  # no later night has a result for these images


def _articles(nights: Sequence[Record], newest: Mapping[JobId, Latest], is_withdrawn: IsWithdrawn) -> list[Article]:
    """The problems of these nights, which come newest first. Within a night the current and the worst come first."""
    found: list[Article] = []
    for age, night in enumerate(nights):
        current = {job_id for job_id, latest in newest.items() if latest.night is night}
        for is_current in (True, False):
            results = [result for result in night.images if (result.job_id in current) == is_current]
            limit = _RECENT_EXCERPT if is_current or age < RECENT_NIGHTS else _OLD_EXCERPT
            for problem in find_problems(results, is_withdrawn):
                # Masked before it is cut, or half of a secret would get through.
                excerpt = secrets.redact(problem.excerpt).strip("\n")
                problem.excerpt = excerpt if len(excerpt) <= limit else "… " + excerpt[-limit:]
                found.append(Article(f"n{night.lock.date}-{len(found)}", night, problem, is_current))
    return found


def _grid(nights: Sequence[Record], articles: Sequence[Article]) -> dict[str, dict[str, tuple[str, str | None]]]:
    """By cell and night, the square's mark, and the anchor of its worst problem."""
    worst: dict[tuple[str, str], Article] = {}
    for article in sorted(articles, key=lambda article: article.problem.rank):
        for cell in article.problem.cells:
            worst.setdefault((article.night.lock.date, cell), article)
    rows: dict[str, dict[str, tuple[str, str | None]]] = {}
    for night in nights:
        for cell, results in night.by_cell().items():
            found = worst.get((night.lock.date, cell))
            mark: str = cell_status(results)
            if mark in ("built", "reused") and found:
                mark = found.problem.severity
            rows.setdefault(cell, {})[night.lock.date] = mark, found.anchor if found else None
    return dict(sorted(rows.items()))


class Pull(NamedTuple):
    """A job's newest good image, and the command that fetches it."""

    result: Result
    night: Record
    command: str
    is_newest: bool  # no later result has failed or been withdrawn


def _pulls(newest_first: Sequence[Record], newest: Mapping[JobId, Latest], is_withdrawn: IsWithdrawn) -> list[Pull]:
    """Each job's newest good image that was not withdrawn, by a name that will not move if it has one."""
    found: dict[JobId, Pull] = {}
    for night in newest_first:
        for result in night.images:
            if result.good and result.job_id not in found and not is_withdrawn(result.digest):
                dated = [tag for tag in result.tags if tag not in result.moving_tags]
                names = list(filter(None, [*dated, result.reference, *result.tags]))
                if names:
                    is_newest = result.job_id in newest and newest[result.job_id].night is night
                    found[result.job_id] = Pull(result, night, shlex.join(["docker", "pull", names[0]]), is_newest)
    return [found[job_id] for job_id in sorted(found)]


@dataclass
class Bar:
    """One build or check on a timeline, and the cells that it served."""

    span: Span
    label: str
    mark: str
    cells: list[str] = field(default_factory=list)

    @property
    def end(self) -> datetime:
        """When it was over."""
        return self.span.started + timedelta(seconds=self.span.seconds)


class Timeline(NamedTuple):
    """What ran when in one night, by builder and lane."""

    night: Record
    start: datetime
    seconds: float
    lanes: dict[str, list[list[Bar]]]  # each in rows, so that no bars overlap


def _bars(result: Result) -> Iterator[Bar]:
    for span in result.spans:
        yield Bar(span, result.image, result.status if result.status in ("failed", "cancelled") else "built")
    for check in result.outcomes:
        if check.span and not check.remembered:
            marks = {"passed": "reused", "failed": "failed", "regressed": "warned"}
            yield Bar(check.span, f"{check_name(check)} of {result.image}", marks.get(check.status, "cancelled"))


def _timeline(night: Record) -> Timeline | None:
    bars: dict[tuple[object, ...], Bar] = {}
    for result in night.images:
        for bar in _bars(result):
            # Cells that share a build carry the same spans.
            same = (bar.span.lane, bar.span.started, bar.span.seconds, bar.label, result.key)
            bars.setdefault(same, bar).cells.append(result.cell)
    if not bars:
        return None
    lanes: dict[str, list[list[Bar]]] = {}
    for bar in sorted(bars.values(), key=lambda bar: bar.span.started):
        rows = lanes.setdefault(bar.span.lane, [])
        free = [row for row in rows if row[-1].end <= bar.span.started]
        if free:
            free[0].append(bar)
        else:
            rows.append([bar])
    start = min(bar.span.started for bar in bars.values())
    end = max(bar.end for bar in bars.values())
    return Timeline(night, start, (end - start).total_seconds() or 1, lanes)


@dataclass
class Point:
    """A night's value, and its place in a plot."""

    index: int  # among all nights, oldest first, so that all plots share one time axis
    value: float
    flagged: bool = False
    x: float = 0
    y: float = 0


class Plot(NamedTuple):
    """One number over the nights."""

    points: list[Point]
    low: float
    high: float


class Series(NamedTuple):
    """Names one number that a benchmark measures in an image."""

    image: str
    benchmark: str
    metric: str
    unit: str
    higher_is_better: bool


def _plot(points: list[Point], nights: int, low: float, high: float) -> Plot:
    for point in points:
        across = point.index / (nights - 1) if nights > 1 else 0.5
        down = (high - point.value) / (high - low) if high > low else 0.5
        point.x = round(_MARGIN + across * (_WIDTH - 2 * _MARGIN), 1)
        point.y = round(_MARGIN + down * (_HEIGHT - 2 * _MARGIN), 1)
    return Plot(points, low, high)


def _cached_builds(night: Record) -> list[Result]:
    """One result for each build that counted cache hits."""
    builds: dict[object, Result] = {}
    for result in night.images:
        if result.cache and result.cache.hits + result.cache.misses:
            builds.setdefault(result.key or result.job_id, result)
    return list(builds.values())


def _cache_plots(nights: Sequence[Record]) -> dict[str, Plot]:
    """The share of compiles that hit the cache, and of images that were reused, in per cent."""
    hits, reused = [], []
    for index, night in enumerate(nights):
        counts = [result.cache for result in _cached_builds(night) if result.cache]
        if counts:
            hits.append(Point(index, 100 * sum(c.hits for c in counts) / sum(c.hits + c.misses for c in counts)))
        statuses = [result.status for result in night.images]
        if statuses:
            reused.append(Point(index, 100 * statuses.count("reused") / len(statuses)))
    rates = {"Cache hits in builds": hits, "Images reused whole": reused}
    return {name: _plot(points, len(nights), 0, 100) for name, points in rates.items() if points}


def benchmark_plots(nights: Sequence[Record]) -> dict[Series, dict[str, Plot]]:
    """A plot for each metric and cell."""
    histories: dict[tuple[Series, str], list[Point]] = {}
    for index, night in enumerate(nights):
        for result in night.images:
            for run in result.benchmarks:
                for metric in run.metrics:
                    series = Series(result.image, check_name(run), metric.name, metric.unit, metric.higher_is_better)
                    if math.isfinite(metric.value):
                        point = Point(index, metric.value, flagged=metric.regressed)
                        histories.setdefault((series, result.cell), []).append(point)
    plots: dict[Series, dict[str, Plot]] = {}
    for (series, cell), points in sorted(histories.items()):
        low, high = min(point.value for point in points), max(point.value for point in points)
        # A scale that spans at least a fifth of the value keeps noise looking like noise.
        padding = max(0, abs(high) / 5 - (high - low)) / 2
        plots.setdefault(series, {})[cell] = _plot(points, len(nights), low - padding, high + padding)
    return plots
