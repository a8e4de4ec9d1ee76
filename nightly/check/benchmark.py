"""Runs a benchmark in a new image and in its baseline, turn and turn about."""

import functools
import json
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist, median
from typing import Any, NamedTuple

from nightly.check.command import RunCommand, allocated
from nightly.check.model import ClusterFault, CommandFailed, Lane, PullFailed, Task
from nightly.config.model import Benchmark
from nightly.records.record import CheckResult, Metric
from nightly.support.errors import NightlyError
from nightly.support.secrets import redact
from nightly.support.state import State
from nightly.support.text import printable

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


_FORM = "benchmark.json must hold [{name, unit, value}] or pytest-benchmark's JSON"
_KEYS = {"name", "unit", "value", "higher_is_better", "range", "extra"}


def readings(folder: Path) -> dict[str, Reading]:
    """The numbers in a folder's benchmark.json. It raises ValueError with what is wrong."""
    try:
        data: Any = json.loads((folder / "benchmark.json").read_bytes())
        if isinstance(data, dict):
            data = [
                {"name": entry.get("fullname") or entry["name"], "unit": "s", "value": entry["stats"]["median"]}
                for entry in data["benchmarks"]
            ]
        found = dict(map(_reading, data))
    except FileNotFoundError:
        raise ValueError("it wrote no $NIGHTLY_OUT/benchmark.json") from None
    except (KeyError, TypeError, AttributeError, OSError, json.JSONDecodeError) as error:
        raise ValueError(f"{_FORM} ({type(error).__name__}: {error})") from None
    if not found or len(found) < len(data):
        raise ValueError(f"{_FORM}, with at least one entry and no name twice")
    return found


def _reading(entry: dict[str, Any]) -> tuple[str, Reading]:
    entry = {key.replace("-", "_"): value for key, value in entry.items()}
    # Passing over a key that meant "higher is better" would turn the verdict round.
    if extra := sorted(entry.keys() - _KEYS):
        raise ValueError(f"benchmark.json has the unknown key {extra[0]!r}; use name, unit, value and higher_is_better")
    name, unit = (redact(printable(str(text))) for text in (entry["name"], entry.get("unit", "")))
    if isinstance(entry["value"], bool | str) or not math.isfinite(entry["value"]):
        raise ValueError(f"in benchmark.json, the value of {name!r} is not a finite number")
    return name, Reading(entry["value"], unit, entry.get("higher_is_better") is True)


class _BaselineFailed(Exception):
    """The benchmark does not run in the older image."""


@dataclass(frozen=True)
class Measurement:
    """One try of a benchmark. Both images run in one allocation, and so on the same GPUs."""

    lane: Lane
    task: Task
    spec: Benchmark
    state: State
    needs_baseline: bool  # the user named the baseline, so doing without it is an error

    def compare(self, reference: str, baseline: str | None, out: Path) -> CheckResult:
        """Measures both images, and says whether the new one has regressed."""
        if baseline is None or baseline == reference:
            return self._alone(reference, out, "no earlier image to compare with")
        try:
            return self._in_turn(reference, baseline, out)
        except (_BaselineFailed, PullFailed) as error:
            if isinstance(error, PullFailed) and error.image == reference:
                raise
            if self.needs_baseline:
                raise NightlyError(f"in {baseline}: {error}") from None
            return self._alone(reference, out, f"not compared, since in the last good image: {error}")

    def _alone(self, reference: str, out: Path, reason: str) -> CheckResult:
        """One round shows that the benchmark runs. More would tell nothing, since a baseline is measured anew."""
        with allocated(self.lane, self.task, [reference]) as run:
            metrics = summarise([self._round(run, reference, out)], [], self.spec.threshold)
        return CheckResult(name="", status="passed", reason=reason, metrics=metrics, rounds=1)

    def _in_turn(self, reference: str, baseline: str, out: Path) -> CheckResult:
        spec, outcome = self.spec, CheckResult(name="", status="passed", baseline=baseline)
        with allocated(self.lane, self.task, [baseline, reference] * spec.rounds * MAX_BATCHES) as run:
            new_round = functools.partial(self._round, run, reference, out)
            old_round = functools.partial(self._baseline_round, run, baseline)
            outcome.metrics, outcome.rounds = compare(new_round, old_round, spec.rounds, spec.threshold)
        if slower := [f"{m.name} {m.slowdown:.0%} worse" for m in outcome.metrics if m.regressed]:
            outcome.status, outcome.reason = "regressed", ", ".join(slower)
        elif in_doubt(outcome.metrics, spec.threshold):
            outcome.reason = "over the threshold, but not significant; more `rounds` would tell"
        return outcome

    def _baseline_round(self, run: RunCommand, baseline: str) -> Round:
        try:
            with self.state.scratch() as folder:
                return self._round(run, baseline, folder / "out")
        except ClusterFault:
            raise
        except (CommandFailed, NightlyError) as error:
            raise _BaselineFailed(str(error)) from None

    def _round(self, run: RunCommand, image: str, out: Path) -> Round:
        self.task.log(f"nightly: round in {image}\n")
        shutil.rmtree(out, ignore_errors=True)
        code = run(out).code
        try:
            return readings(out)
        except ValueError as error:
            raise CommandFailed(str(error), code) from None
