"""Decides from the rounds of a benchmark whether an image is slower than its baseline."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import NormalDist, median
from typing import NamedTuple

from nightly.records.record import Metric

FALSE_ALARMS = 0.01  # for a whole benchmark, however many metrics it has
MAX_BATCHES = 3  # of rounds; each is another chance of a false alarm
_EXACT_UP_TO = 60


class Reading(NamedTuple):
    """One number from one round of a benchmark."""

    value: float
    unit: str = ""
    higher_is_better: bool = False


Round = Mapping[str, Reading]


@functools.cache
def _arrangements(n: int, m: int) -> list[int]:
    """For each u, in how many orders of n and m values exactly u pairs have the first kind below the second."""
    counts = [1] + [0] * (n * m)
    for k in range(1, n + 1):
        for u in range(n * m, m + k - 1, -1):
            counts[u] -= counts[u - m - k]
        for u in range(k, n * m + 1):
            counts[u] += counts[u - k]
    return counts


def p_larger(new: Sequence[float], old: Sequence[float]) -> float:
    """One-sided Mann-Whitney test. It goes by rank, so an outlier weighs no more than any other value."""
    n, m = len(new), len(old)
    u = math.ceil(sum((a < b) + (a == b) / 2 for a in new for b in old))
    if max(n, m) > _EXACT_UP_TO:
        return NormalDist(n * m / 2, math.sqrt(n * m * (n + m + 1) / 12)).cdf(u + 0.5)
    return sum(_arrangements(n, m)[: u + 1]) / math.comb(n + m, n)


def summarise(new: Sequence[Round], old: Sequence[Round], threshold: float) -> list[Metric]:
    """Each metric's median in the new image, and how it compares with the old."""
    readings = {name: reading for round_ in new for name, reading in round_.items()}
    metrics = []
    for name, (_, unit, higher_is_better) in readings.items():
        now, before = _values(new, name, unit), _values(old, name, unit)
        metric = Metric(name=name, unit=unit, value=median(now), higher_is_better=higher_is_better)
        if before:
            metric.baseline = median(before)
            worse, better = (before, now) if higher_is_better else (now, before)
            gap = median(worse) - median(better)
            metric.slowdown = gap / (abs(metric.baseline) or abs(gap) or 1)  # from 0, any change counts as 100%
            metric.p_value = p_larger(worse, better)
            is_significant = metric.p_value <= FALSE_ALARMS / MAX_BATCHES / len(readings)
            metric.regressed = metric.slowdown > threshold and is_significant
        metrics.append(metric)
    return metrics


def _values(rounds: Sequence[Round], name: str, unit: str) -> list[float]:
    """A reading in another unit cannot be compared, and is left out."""
    return [round_[name].value for round_ in rounds if name in round_ and round_[name].unit == unit]


def in_doubt(metrics: Sequence[Metric], threshold: float) -> bool:
    """Whether some metric is over the threshold without being significant."""
    return any((metric.slowdown or 0) > threshold and not metric.regressed for metric in metrics)


def compare(
    run_new: Callable[[], Round], run_old: Callable[[], Round], rounds: int, threshold: float
) -> tuple[list[Metric], int]:
    """Runs rounds in turn, and gives the metrics and the count of rounds. A doubt earns more rounds."""
    new: list[Round] = []
    old: list[Round] = []
    for _ in range(MAX_BATCHES):
        for _ in range(rounds):
            old.append(run_old())
            new.append(run_new())
        metrics = summarise(new, old, threshold)
        if not in_doubt(metrics, threshold):
            break
    return metrics, len(new)
