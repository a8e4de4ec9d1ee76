"""Runs a benchmark in a new image and in its baseline, turn and turn about."""

import functools
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightly.check.command import RunCommand, allocated
from nightly.check.comparison import MAX_BATCHES, Reading, Round, compare, in_doubt, summarise
from nightly.check.model import ClusterFault, CommandFailed, Lane, PullFailed, Task
from nightly.config.model import Benchmark
from nightly.records.record import CheckResult
from nightly.support.errors import NightlyError
from nightly.support.secrets import redact
from nightly.support.state import State
from nightly.support.text import printable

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
