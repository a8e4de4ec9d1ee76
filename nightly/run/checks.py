"""Gives each check and benchmark of an image its verdict: remembered, or by running it."""

import contextlib
import functools
import shutil
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TextIO

from nightly.config.model import Benchmark
from nightly.plan.model import Job, Probe
from nightly.run import outputs, statistics
from nightly.run.context import Run
from nightly.run.executor import CommandFailed, Executor
from nightly.store.record import CheckResult, Span, now
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.once import Once
from nightly.support.secrets import redact
from nightly.support.text import printable

_EXCERPT_LINES = 25


class Checker:
    def __init__(self, run: Run, executor: Executor) -> None:
        self._run, self._executor = run, executor
        self._memory: Once[CheckResult | None] = Once()
        self._outcomes: Once[CheckResult] = Once()

    def remembered(self, probe: Probe, digest: str) -> CheckResult | None:
        if probe.is_benchmark and self._run.options.against:
            return None
        key = digest, probe.definition
        return self._memory(key, lambda: self._run.store.records.remembered(*key))

    def start(self, job: Job, digest: str, baseline: str | None) -> list[Future[CheckResult]]:
        """Starts all of a job's probes, each as soon as those that it comes after have passed."""
        verdicts: Once[CheckResult] = Once()
        checks = {probe.name: probe for probe in job.probes if not probe.is_benchmark}

        def verdict(probe: Probe) -> CheckResult:
            def decide() -> CheckResult:
                earlier = [verdict(checks[name]) for name in probe.spec.after if name in checks]
                return _judged(probe, self._outcome(job, probe, digest, baseline, earlier))

            return verdicts((probe.is_benchmark, probe.name), decide)

        return [stop.spawn(functools.partial(verdict, probe)) for probe in job.probes]

    def _outcome(
        self, job: Job, probe: Probe, digest: str, baseline: str | None, earlier: list[CheckResult]
    ) -> CheckResult:
        if known := self.remembered(probe, digest):
            return known.model_copy(update={"remembered": True, "span": None})
        if broken := [check.name for check in earlier if check.status not in ("passed", "skipped")]:
            return CheckResult(name=probe.name, status="blocked", reason=f"{broken[0]} did not pass")
        if skipped := [check.name for check in earlier if check.status == "skipped"]:
            return CheckResult(name=probe.name, status="skipped", reason=f"{skipped[0]} was skipped")
        return self._outcomes(
            (digest, probe.name, probe.definition), lambda: self._perform(job, probe, digest, baseline)
        )

    def _perform(self, job: Job, probe: Probe, digest: str, baseline: str | None) -> CheckResult:
        from nightly.engine.containers import CannotRun

        run, kind = self._run, "benchmark" if probe.is_benchmark else "check"
        reference = run.store.images.reference(job.name, digest)
        log, out = run.file(job.place, f"{kind}-{probe.name}.log"), run.file(job.place, f"{kind}-{probe.name}")
        outcome = CheckResult(name=probe.name, status="passed")
        try:
            with self._executor.turn(probe, reference) as gpu, log.open("w", encoding="utf-8", buffering=1) as file:
                run.observer.step(job.place, f"{kind} {probe.name}")
                started, clock = now(), time.monotonic()
                try:
                    execute = functools.partial(self._executor.execute, job, probe, gpu=gpu, log=file)
                    if isinstance(probe.spec, Benchmark):
                        self._measure(outcome, probe.spec, execute, reference, baseline, file, out)
                    else:
                        outcome.exit_code = execute(reference, out=out)
                finally:
                    seconds = round(time.monotonic() - clock, 2)
                    outcome.span = Span(lane=probe.spec.lane, started=started, seconds=seconds)
        except CannotRun as error:
            return CheckResult(name=probe.name, status="skipped", reason=str(error))
        except CommandFailed as error:
            outcome.status, outcome.reason, outcome.exit_code = "failed", str(error), error.exit_code
            outcome.excerpt = _tail(log)
        except (NightlyError, OSError) as error:
            return CheckResult(name=probe.name, status="failed", reason=redact(f"could not be run: {error}"))
        outcome.log, outcome.stored_log = str(log), run.store_log(log)
        with contextlib.suppress(OSError):
            out.rmdir()
        if out.exists():
            outcome.out, outcome.junit = str(out), outputs.junit_counts(out)
        self._executor.save_caches(job, probe)
        # A regression that does not reject becomes the next baseline, so it could not be measured again.
        settled = outcome.status == "passed" or (outcome.status == "regressed" and not probe.spec.required)
        if settled and not (probe.is_benchmark and run.options.against):
            run.attempt("remember a pass", lambda: run.store.records.remember(digest, probe.definition, outcome))
        return outcome

    def _measure(
        self,
        outcome: CheckResult,
        spec: Benchmark,
        execute: Callable[..., int],
        reference: str,
        baseline: str | None,
        log: TextIO,
        out: Path,
    ) -> None:
        def one_round(image: str, folder: Path) -> statistics.Round:
            log.write(f"nightly: round in {image}\n")
            shutil.rmtree(folder, ignore_errors=True)
            code = execute(image, out=folder)
            try:
                return outputs.readings(folder)
            except ValueError as error:
                raise CommandFailed(str(error), code) from None

        def old_round() -> statistics.Round:
            if outcome.baseline:
                try:
                    self._executor.fetch(outcome.baseline)
                    with self._run.state.scratch() as folder:
                        return one_round(outcome.baseline, folder / "out")
                except (CommandFailed, NightlyError) as error:
                    if self._run.options.against:
                        raise NightlyError(f"in {outcome.baseline}: {error}") from None
                    outcome.baseline, outcome.reason = None, f"not compared, since in the last good image: {error}"
            return {}

        outcome.baseline = baseline if baseline != reference else None
        outcome.reason = "" if outcome.baseline else "no earlier image to compare with"
        outcome.metrics, outcome.rounds = statistics.compare(
            lambda: one_round(reference, out), old_round, spec.rounds, spec.threshold
        )
        if slower := [f"{m.name} {m.slowdown:.0%} worse" for m in outcome.metrics if m.regressed]:
            outcome.status, outcome.reason = "regressed", ", ".join(slower)
        elif statistics.in_doubt(outcome.metrics, spec.threshold):
            outcome.reason = "over the threshold, but not significant; more `rounds` would tell"


def _judged(probe: Probe, outcome: CheckResult) -> CheckResult:
    outcome = outcome.model_copy(update={"name": probe.name, "required": probe.spec.required})
    if outcome.status == "skipped" and probe.spec.required and not probe.spec.allow_skip:
        outcome.status, outcome.reason = (
            "failed",
            f"cannot run: {outcome.reason}; `allow-skip: true` lets it be skipped",
        )
    outcome.rejects = probe.spec.required and outcome.status not in ("passed", "skipped")
    return outcome


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (64 << 10)))
        lines = deque(file, maxlen=_EXCERPT_LINES)
    return printable("\n".join(line.decode(errors="replace").rstrip()[:400] for line in lines))
