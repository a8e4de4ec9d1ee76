"""Runs a benchmark in a new image and in its baseline, turn and turn about."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nightly.check import outputs, statistics
from nightly.check.command import CommandFailed, Commands
from nightly.config.model import Benchmark
from nightly.plan.model import Job, PlannedCheck
from nightly.store.record import CheckResult
from nightly.support.errors import NightlyError


@dataclass(frozen=True)
class Measurement:
    """One benchmark that has its turn in its lane."""

    commands: Commands
    job: Job
    check: PlannedCheck
    gpu: str | None
    log: Callable[[str], None]
    needs_baseline: bool  # the user named the baseline, so doing without it is an error

    def compare(self, spec: Benchmark, reference: str, baseline: str | None, out: Path) -> CheckResult:
        """Measures both images, and says whether the new one has regressed."""
        outcome = CheckResult(name=self.check.name, status="passed")
        outcome.baseline = baseline if baseline != reference else None
        outcome.reason = "" if outcome.baseline else "no earlier image to compare with"

        def old_round() -> statistics.Round:
            if outcome.baseline:
                try:
                    self.commands.fetch(outcome.baseline)
                    with self.commands.state.scratch() as folder:
                        return self._round(outcome.baseline, folder / "out")
                except (CommandFailed, NightlyError) as error:
                    if self.needs_baseline:
                        raise NightlyError(f"in {outcome.baseline}: {error}") from None
                    outcome.baseline, outcome.reason = None, f"not compared, since in the last good image: {error}"
            return {}

        outcome.metrics, outcome.rounds = statistics.compare(
            lambda: self._round(reference, out), old_round, spec.rounds, spec.threshold
        )
        if slower := [f"{m.name} {m.slowdown:.0%} worse" for m in outcome.metrics if m.regressed]:
            outcome.status, outcome.reason = "regressed", ", ".join(slower)
        elif statistics.in_doubt(outcome.metrics, spec.threshold):
            outcome.reason = "over the threshold, but not significant; more `rounds` would tell"
        return outcome

    def _round(self, image: str, out: Path) -> statistics.Round:
        self.log(f"nightly: round in {image}\n")
        shutil.rmtree(out, ignore_errors=True)
        code = self.commands.run(self.job, self.check, image, self.gpu, self.log, out)
        try:
            return outputs.readings(out)
        except ValueError as error:
            raise CommandFailed(str(error), code) from None
