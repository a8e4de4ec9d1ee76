"""The report page's plots of cache hits and benchmarks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nightly.records.record import CacheCounts, Record, Result
from nightly.records.words import check_name

_WIDTH, _HEIGHT, _MARGIN = 300, 80, 6
_DRIFT = 0.1  # steps that are each too small to be a regression are named once they add up to this


@dataclass
class Point:
    """A night's value, and its place in a plot."""

    index: int  # among all nights, oldest first, so that all plots share one time axis
    value: float
    flagged: bool = False
    baseline: float | None = None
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


def cached_builds(night: Record) -> list[Result]:
    """One result for each build that counted cache hits. What its shards compiled was no hit."""
    builds: dict[object, Result] = {}
    for result in night.images:
        if result.cache and result.cache.hits + result.cache.misses:
            in_shards = sum(shard.cache.misses for shard in night.shards if shard.key == result.key and shard.cache)
            moved = min(in_shards, result.cache.hits)
            counts = CacheCounts(hits=result.cache.hits - moved, misses=result.cache.misses + moved)
            builds.setdefault(result.key or result.job_id, result.model_copy(update={"cache": counts}))
    return list(builds.values())


def cache_plots(nights: Sequence[Record]) -> dict[str, Plot]:
    """The share of compiles that hit the cache, and of images that were reused, in per cent."""
    hits, reused = [], []
    for index, night in enumerate(nights):
        counts = [result.cache for result in cached_builds(night) if result.cache]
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
                        point = Point(index, metric.value, flagged=metric.regressed, baseline=metric.baseline)
                        histories.setdefault((series, result.cell), []).append(point)
    plots: dict[Series, dict[str, Plot]] = {}
    for (series, cell), points in sorted(histories.items()):
        low, high = min(point.value for point in points), max(point.value for point in points)
        # A scale that spans at least a fifth of the value keeps noise looking like noise.
        padding = max(0, abs(high) / 5 - (high - low)) / 2
        plots.setdefault(series, {})[cell] = _plot(points, len(nights), low - padding, high + padding)
    return plots


def worsened(series: Series, plots: dict[str, Plot]) -> Iterator[str]:
    """Names each cell whose newest value has regressed, or has drifted since the first night, and by how much."""
    for cell, plot in plots.items():
        last = plot.points[-1]
        before = (last.flagged and last.baseline) or plot.points[0].value
        change = last.value / before - 1 if before else 0
        if last.flagged or (-change if series.higher_is_better else change) > _DRIFT:
            how = "regressed" if last.flagged else "drifted"
            yield f"{how} in {cell}: {last.value:.4g} {series.unit} against {before:.4g} ({change:+.0%})"
