"""The geometry of the report's timelines and plots."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from nightly.records.record import Metric, Record, Result, Span
from nightly.report.problems import check_name

TIMELINES = 7
WIDTH, HEIGHT, MARGIN = 300, 80, 6


@dataclass
class Bar:
    """One build or check on a timeline, and the cells that it served."""

    span: Span
    label: str
    mark: str
    cells: list[str] = field(default_factory=list)
    left: float = 0  # in per cent, like the width
    width: float = 0


class Timeline(NamedTuple):
    """What ran when in one night, by builder and lane."""

    night: Record
    start: datetime
    seconds: float
    lanes: dict[str, list[list[Bar]]]  # each in rows, so that no bars overlap


class Point(NamedTuple):
    """A sample's position in a plot."""

    x: float
    y: float
    value: float
    night: Record
    flagged: bool


class Sample(NamedTuple):
    """A value to plot."""

    value: float
    flagged: bool = False


class Plot(NamedTuple):
    """One number over the nights."""

    points: list[Point]
    low: float
    high: float
    since: datetime
    until: datetime


class Series(NamedTuple):
    """Names one number that a benchmark measures in an image."""

    image: str
    benchmark: str
    metric: str
    unit: str
    higher_is_better: bool


def timelines(nights: Sequence[Record]) -> list[Timeline]:
    """The timelines of the newest nights in which something ran, newest first."""
    return list(itertools.islice(filter(None, map(_timeline, reversed(nights))), TIMELINES))


def _activities(result: Result) -> Iterator[Bar]:
    for span in result.spans:
        yield Bar(span, result.image, result.status if result.status in ("failed", "cancelled") else "built")
    for check in result.outcomes:
        if check.span and not check.remembered:
            marks = {"passed": "reused", "failed": "failed", "regressed": "warned"}
            yield Bar(check.span, f"{check_name(check)} of {result.image}", marks.get(check.status, "cancelled"))


def _timeline(night: Record) -> Timeline | None:
    bars: dict[tuple[object, ...], Bar] = {}
    for result in night.images:
        for bar in _activities(result):
            # Cells that share a build carry the same spans.
            same = (bar.span.lane, bar.span.started, bar.span.seconds, bar.label, result.key)
            bars.setdefault(same, bar).cells.append(result.cell)
    if not bars:
        return None
    ordered = sorted(bars.values(), key=lambda bar: bar.span.started)
    start = ordered[0].span.started
    seconds = max((_end(bar) - start).total_seconds() for bar in ordered) or 1
    lanes: dict[str, list[list[Bar]]] = {}
    for bar in ordered:
        bar.left = round(100 * (bar.span.started - start).total_seconds() / seconds, 2)
        bar.width = round(100 * bar.span.seconds / seconds, 2)
        rows = lanes.setdefault(bar.span.lane, [])
        row = next((row for row in rows if _end(row[-1]) <= bar.span.started), None)
        if row is None:
            rows.append(row := [])
        row.append(bar)
    return Timeline(night, start, seconds, lanes)


def _end(bar: Bar) -> datetime:
    return bar.span.started + timedelta(seconds=bar.span.seconds)


def _plot(nights: Sequence[Record], values: Mapping[int, Sample], low: float, high: float) -> Plot:
    """Lays out one plot. `values` go by the night's index, so that all plots share one time axis."""

    def place(share: float, length: int) -> float:
        return round(MARGIN + share * (length - 2 * MARGIN), 1)

    last = len(nights) - 1
    points = [
        Point(
            place(index / last if last else 0.5, WIDTH),
            place((high - value) / (high - low) if high > low else 0.5, HEIGHT),
            value,
            nights[index],
            flagged,
        )
        for index, (value, flagged) in values.items()
    ]
    return Plot(points, low, high, nights[0].lock.time, nights[-1].lock.time)


def cached_builds(night: Record) -> list[Result]:
    """One result for each build that counted cache hits."""
    counted = (result for result in night.images if result.cache and result.cache.hits + result.cache.misses)
    builds: dict[object, Result] = {}
    for result in counted:
        builds.setdefault(result.key or result.job_id, result)
    return list(builds.values())


def cache_rates(nights: Sequence[Record]) -> dict[str, Plot]:
    """Plots of the share of compiles that hit the cache, and of images that were reused, in per cent."""
    hits, reused = {}, {}
    for index, night in enumerate(nights):
        if counts := [result.cache for result in cached_builds(night) if result.cache]:
            hits[index] = Sample(100 * sum(c.hits for c in counts) / sum(c.hits + c.misses for c in counts))
        if statuses := [result.status for result in night.images]:
            reused[index] = Sample(100 * statuses.count("reused") / len(statuses))
    rates = {"Cache hits in builds": hits, "Images reused whole": reused}
    return {name: _plot(nights, values, 0, 100) for name, values in rates.items() if values}


def _metrics(night: Record) -> Iterator[tuple[Series, str, Metric]]:
    for result in night.images:
        for benchmark in result.benchmarks:
            for metric in benchmark.metrics:
                if math.isfinite(metric.value):
                    name = check_name(benchmark)
                    series = Series(result.image, name, metric.name, metric.unit, metric.higher_is_better)
                    yield series, result.cell, metric


def benchmarks(nights: Sequence[Record]) -> dict[Series, dict[str, Plot]]:
    """A plot for each metric and cell."""
    values: dict[tuple[Series, str], dict[int, Sample]] = {}
    for index, night in enumerate(nights):
        for series, cell, metric in _metrics(night):
            values.setdefault((series, cell), {})[index] = Sample(metric.value, metric.regressed)
    plots: dict[Series, dict[str, Plot]] = {}
    for (series, cell), history in sorted(values.items()):
        low, high = min(history.values()).value, max(history.values()).value
        # A scale that spans at least a fifth of the value keeps noise looking like noise.
        padding = max(0, abs(high) / 5 - (high - low)) / 2
        plots.setdefault(series, {})[cell] = _plot(nights, history, low - padding, high + padding)
    return plots
