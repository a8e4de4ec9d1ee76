"""Gives each check and benchmark of an image its verdict: remembered, or by running it."""

import contextlib
import functools
import itertools
import shutil
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

from nightly.check import outputs
from nightly.check.benchmark import Measurement
from nightly.check.command import CommandFailed, Commands
from nightly.check.model import CheckOrder
from nightly.config.model import Benchmark
from nightly.plan.model import Job, PlannedCheck
from nightly.store.logs import Logs
from nightly.store.record import CheckResult, JobId, Span, now
from nightly.store.store import Store
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.failures import CannotRun, Warn, only_warning
from nightly.support.once import Memo, Once
from nightly.support.secrets import redact
from nightly.support.text import printable

_EXCERPT_LINES = 25


class CheckRunner:
    """Runs each check at most once for each image, and not at all where the store remembers a pass."""

    def __init__(self, store: Store, commands: Commands, logs: Logs, warn: Warn, chosen_baseline: bool) -> None:
        """With `chosen_baseline`, benchmarks are compared with an image that the user named, so none is remembered."""
        self._store, self._commands, self._logs, self._warn = store, commands, logs, warn
        self._chosen_baseline = chosen_baseline
        self._passes: Memo[CheckResult | None] = Memo()
        self._outcomes: Once[CheckResult] = Once()

    def prepare(self, jobs: list[Job], digests: Mapping[JobId, str | None]) -> None:
        """Copies the files of the checks that will run, and reaches the engine if one of them may not be skipped."""

        def needs_engine(job: Job) -> bool:
            digest = digests[job.id]
            to_run = [check for check in job.checks if not (digest and self._remembered(check, digest))]
            for check in to_run:
                self._commands.prepare(check)
            return any(check.spec.required and not check.spec.allow_skip for check in to_run)

        if any(stop.in_parallel(needs_engine, jobs)):
            self._commands.engine()

    def start(self, order: CheckOrder) -> list[Future[CheckResult]]:
        """Starts all of a job's checks and benchmarks, each as soon as those that it comes after have passed."""
        verdicts: Once[CheckResult] = Once()
        by_name = {check.name: check for check in order.job.checks if not check.is_benchmark}

        def verdict(check: PlannedCheck) -> CheckResult:
            def decide() -> CheckResult:
                earlier = [verdict(by_name[name]) for name in check.spec.after if name in by_name]
                return _judged(check, self._outcome(order, check, earlier))

            return verdicts((check.is_benchmark, check.name), decide)

        return [stop.spawn(functools.partial(verdict, check)) for check in order.job.checks]

    def _outcome(self, order: CheckOrder, check: PlannedCheck, earlier: list[CheckResult]) -> CheckResult:
        if known := self._remembered(check, order.digest):
            return known.model_copy(update={"remembered": True, "span": None})
        if broken := [other.name for other in earlier if other.status not in ("passed", "skipped")]:
            return CheckResult(name=check.name, status="blocked", reason=f"{broken[0]} did not pass")
        if skipped := [other.name for other in earlier if other.status == "skipped"]:
            return CheckResult(name=check.name, status="skipped", reason=f"{skipped[0]} was skipped")
        return self._outcomes((order.digest, check.name, check.definition), lambda: self._perform(order, check))

    def _remembered(self, check: PlannedCheck, digest: str) -> CheckResult | None:
        if check.is_benchmark and self._chosen_baseline:
            return None
        key = digest, check.definition
        return self._passes(key, lambda: self._store.records.remembered(*key))

    def _perform(self, order: CheckOrder, check: PlannedCheck) -> CheckResult:
        job, kind = order.job, "benchmark" if check.is_benchmark else "check"
        reference = self._store.images.reference(job.name, order.digest)
        log, out = (self._logs.path(job.id, f"{kind}-{check.name}{ending}") for ending in (".log", ""))
        outcome = CheckResult(name=check.name, status="passed")
        try:
            with self._commands.turn(check, reference) as gpu:
                order.on_step(f"{kind} {check.name}")
                started, clock = now(), time.monotonic()
                try:
                    outcome = self._with_retries(order, check, reference, gpu, log, out)
                finally:
                    seconds = round(time.monotonic() - clock, 2)
                    outcome.span = Span(lane=check.spec.lane, started=started, seconds=seconds)
        except CannotRun as error:
            return CheckResult(name=check.name, status="skipped", reason=str(error))
        except CommandFailed as error:
            outcome.status, outcome.reason, outcome.exit_code = "failed", str(error), error.exit_code
            outcome.excerpt = _tail(log) if log.exists() else ""
        except (NightlyError, OSError) as error:
            return CheckResult(name=check.name, status="failed", reason=redact(f"could not be run: {error}"))
        outcome.log, outcome.stored_log = str(log), self._logs.upload(log)
        with contextlib.suppress(OSError):
            out.rmdir()
        if out.exists():
            outcome.out, outcome.junit = str(out), outputs.junit_counts(out)
        self._commands.kernel_caches.save(job, check)
        self._remember(check, order.digest, outcome)
        return outcome

    def _with_retries(
        self, order: CheckOrder, check: PlannedCheck, reference: str, gpu: str | None, log: Path, out: Path
    ) -> CheckResult:
        write = functools.partial(self._logs.append, log)
        write("")

        def one_try() -> CheckResult:
            if isinstance(check.spec, Benchmark):
                measurement = Measurement(self._commands, order.job, check, gpu, write, self._chosen_baseline)
                return measurement.compare(check.spec, reference, order.baseline, out)
            code = self._commands.run(order.job, check, reference, gpu, write, out)
            return CheckResult(name=check.name, status="passed", exit_code=code)

        for failures in itertools.count():
            try:
                outcome = one_try()
                break
            except CommandFailed as error:
                if failures >= check.spec.retries:
                    raise
                write(f"nightly: try {failures + 1} failed ({error}); trying again\n")
                shutil.rmtree(out, ignore_errors=True)  # its JUnit files would count against a later pass
        if failures and outcome.status == "passed":
            outcome.flaky, outcome.reason = True, f"flaky: passed on try {failures + 1}"
        return outcome

    def _remember(self, check: PlannedCheck, digest: str, outcome: CheckResult) -> None:
        # A regression that does not reject becomes the next baseline, so it could not be measured again.
        settled = outcome.status == "passed" or (outcome.status == "regressed" and not check.spec.required)
        if settled and not (check.is_benchmark and self._chosen_baseline):
            with only_warning(self._warn, "remember a pass"):
                self._store.records.remember(digest, check.definition, outcome)


def _judged(check: PlannedCheck, outcome: CheckResult) -> CheckResult:
    """Applies `required` and `allow-skip`, in which cells that share an outcome may differ."""
    outcome = outcome.model_copy(update={"name": check.name, "required": check.spec.required})
    if outcome.status == "skipped" and check.spec.required and not check.spec.allow_skip:
        outcome.status = "failed"
        outcome.reason = f"cannot run: {outcome.reason}; `allow-skip: true` lets it be skipped"
    outcome.rejects = check.spec.required and outcome.status not in ("passed", "skipped")
    return outcome


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (64 << 10)))
        lines = deque(file, maxlen=_EXCERPT_LINES)
    return printable("\n".join(line.decode(errors="replace").rstrip()[:400] for line in lines))
