"""Gives each check and benchmark of an image its verdict: remembered, or by running it."""

import contextlib
import functools
import itertools
import re
import shutil
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from nightly.check import suite
from nightly.check.baselines import Baselines
from nightly.check.benchmark import Measurement
from nightly.check.command import Commands, allocated, past_cluster_faults
from nightly.check.local import PlatformEngines
from nightly.check.model import CheckOrder, CommandFailed, Lane, Task
from nightly.config.model import Benchmark
from nightly.plan.model import Job, PlannedCheck
from nightly.plan.recipe import native_platform
from nightly.records import kinds
from nightly.records.record import CheckResult, JobId, Span
from nightly.records.store import Logs, Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import CannotRun, NightlyError, only_warning
from nightly.support.files import append_to_log
from nightly.support.secrets import redact
from nightly.support.stop import Once
from nightly.support.text import fingerprint, printable

WAYS_OUT = (
    "Give the check a lane on a cluster, or name an engine that can run it in DOCKER_HOST or build.builders. To tag "
    "untested images instead, give it `allow-skip: true`; on a shipped recipe, write `extends: [RECIPE, no-gpu]`, "
    "or with a copy of one add `-c configurations/no-gpu.yml`"
)
_EXCERPT_LINES = 25
_NOT_RUN = ("skipped", "unchecked")
_HARMLESS = ("passed", *_NOT_RUN)


@dataclass(frozen=True)
class _Target:
    """What a check runs in, and where."""

    lane: Lane
    reference: str
    is_native: bool = True  # else the engine would take another platform out of the baseline's index
    platform: str | None = None  # for an image of several


class CheckRunner:
    """Runs each check at most once for each image, and not at all where the store remembers a pass."""

    def __init__(
        self,
        store: Store,
        commands: Commands,
        engines: PlatformEngines,
        logs: Logs,
        *,
        chosen_baseline: bool,
        rebaseline: bool = False,
    ) -> None:
        """With `chosen_baseline`, benchmarks are compared with an image that the user named, so none is remembered.

        With `rebaseline`, they are measured anew, tonight's failed tests count as known, and that is remembered.
        """
        self._store, self._commands, self._logs = store, commands, logs
        self._engines, self._chosen_baseline, self._rebaseline = engines, chosen_baseline, rebaseline
        self._passes: Once[CheckResult | None] = Once()
        self._outcomes: Once[CheckResult] = Once(keep_errors=True)

    def prepare(self, jobs: list[Job], digests: Mapping[JobId, str | None]) -> None:
        """Gets the checks that will run ready, and raises if one that may not be skipped cannot run."""
        stop.in_parallel(lambda job: self._prepare(job, digests[job.id]), jobs)

    def _prepare(self, job: Job, digest: str | None) -> None:
        platforms: Sequence[str | None] = _several_platforms(job) or [None]
        for check, platform in itertools.product(job.checks, platforms):
            if digest and self._remembered(check, digest, platform):
                continue
            self._commands.prepare(check)
            if check.spec.allow_skip or not check.spec.required:
                continue
            try:
                lane, _ = self._lane(check, platform)
                if not (digest and lane is self._engines.default and self._remembered(check, digest, None)):
                    lane.require(check.spec, platform or _first_platform(job))
            except CannotRun as error:
                raise CannotRun(f"the check {check.name} of {job.name} cannot run: {error}\n{WAYS_OUT}") from None

    def start(self, order: CheckOrder) -> list[Future[list[CheckResult]]]:
        """Starts all of a job's checks and benchmarks, each as soon as those that it comes after have passed."""
        verdicts: Once[CheckResult] = Once(keep_errors=True)
        by_name = {check.name: check for check in order.job.checks if not check.is_benchmark}

        def verdict(check: PlannedCheck, platform: str | None) -> CheckResult:
            def decide() -> CheckResult:
                earlier = [verdict(by_name[name], platform) for name in check.spec.after if name in by_name]
                return self._verdict(order, check, platform, earlier)

            return verdicts((check.is_benchmark, check.name, platform), decide)

        def on_all_platforms(check: PlannedCheck) -> list[CheckResult]:
            outcomes = stop.in_parallel(functools.partial(verdict, check), _several_platforms(order.job))
            if all(outcome.status == "unchecked" for outcome in outcomes):
                # The image has one platform, or else would pass with nothing run. The default engine decides.
                return [verdict(check, None), *outcomes]
            return outcomes

        return [stop.spawn(functools.partial(on_all_platforms, check)) for check in order.job.checks]

    def _verdict(
        self, order: CheckOrder, check: PlannedCheck, platform: str | None, earlier: list[CheckResult]
    ) -> CheckResult:
        """What an outcome, which cells may share, means for this one."""
        outcome = self._outcome(order, check, platform, earlier)
        if outcome.status in _NOT_RUN:
            outcome = self._earlier_failure(check, order.digest, platform, outcome) or outcome
        outcome = _with_its_rules(check, platform, outcome)
        if outcome.status == "passed":
            if outcome.remembered and outcome.junit and order.digest == order.last_good:  # its news is old
                outcome.junit = outcome.junit.model_copy(update={"newly_failed": [], "fixed": [], "missing": 0})
        elif check.is_benchmark:  # so that the next night has the same
            outcome.baseline = outcome.baseline or order.baseline(check.name)
        elif check.spec.fails_on_new and not outcome.rejects:
            with only_warning("keep the names of a check's tests"):
                Baselines(self._store.records, check, platform).hand_on(order.digest, order.last_good)
        return outcome

    def _outcome(
        self, order: CheckOrder, check: PlannedCheck, platform: str | None, earlier: list[CheckResult]
    ) -> CheckResult:
        if known := self._remembered(check, order.digest, platform):
            return known
        try:
            target = self._target(order, check, platform)
        except CannotRun as error:
            return CheckResult(name=check.name, status="unchecked", reason=str(error))
        # A pass that names no platform was on the default engine.
        if target.lane is self._engines.default and (known := self._remembered(check, order.digest, None)):
            return known
        # A failure says more than a skip, so it is looked for first.
        for other in sorted(earlier, key=lambda other: other.status in _HARMLESS):
            if other.status in _NOT_RUN:
                return CheckResult(name=check.name, status=other.status, reason=f"{other.name} was {other.status}")
            if other.status != "passed":
                return CheckResult(name=check.name, status="blocked", reason=f"{other.name} did not pass")
        key = order.digest, check.name, check.definition, platform, check.spec.fails_on_new and order.last_good
        return self._outcomes(key, lambda: self._perform(order, check, target))

    def _earlier_failure(
        self, check: PlannedCheck, digest: str, platform: str | None, skip: CheckResult
    ) -> CheckResult | None:
        """A failure outlives a skip, even if the check has been edited since."""
        failure = next(filter(None, map(self._store.records.failure, _verdict_ids(check, digest, platform))), None)
        if failure:
            failure.remembered, failure.span = True, None
            failure.reason += f", when it last ran in this image; it cannot run now: {skip.reason}"
        return failure

    def _lane(self, check: PlannedCheck, platform: str | None) -> tuple[Lane, bool]:
        """Where a check runs, and whether that place would choose the platform from an index by itself."""
        if cluster := self._commands.cluster_of(check):
            return cluster, True
        return self._engines.for_platform(platform) if platform else (self._engines.default, True)

    def _target(self, order: CheckOrder, check: PlannedCheck, platform: str | None) -> _Target:
        image, digest, registry = order.job.name, order.digest, self._store.registry
        lane, is_native = self._lane(check, platform)
        if platform and registry and not is_native:
            digest = registry.platform_digest(image, digest, platform)
        return _Target(lane, self._store.images.reference(image, digest), is_native, platform)

    def _remembered(self, check: PlannedCheck, digest: str, platform: str | None) -> CheckResult | None:
        if check.spec.always or (check.is_benchmark and (self._chosen_baseline or self._rebaseline)):
            return None
        key = digest, _definition(check, platform)
        known = self._passes(key, lambda: self._store.records.remembered(*key))
        if not known or (known.status == "passed" and self._has_failed_since(check, digest, platform)):
            return None
        known.remembered, known.span = True, None
        return known

    def _has_failed_since(self, check: PlannedCheck, digest: str, platform: str | None) -> bool:
        verdict_ids = _verdict_ids(check, digest, platform)
        return any(self._store.records.failed_in(check.spec.lane, verdict_id) for verdict_id in verdict_ids)

    def _perform(self, order: CheckOrder, check: PlannedCheck, target: _Target) -> CheckResult:
        job, kind = order.job, "benchmark" if check.is_benchmark else "check"
        title = f"{kind} {check.name}" + (f" on {target.platform}" if target.platform else "")
        log, out = (
            self._logs.path(job.id, order.log_prefix + re.sub("[ /]", "-", title) + ending) for ending in (".log", "")
        )
        outcome = CheckResult(name=check.name, status="passed")
        starts: list[tuple[datetime, float]] = []

        def on_start() -> None:
            order.on_step(title)
            starts.append((now(), time.monotonic()))

        try:
            write = functools.partial(append_to_log, log)
            task = self._commands.task(job, check, target.platform or _first_platform(job), write)
            task = replace(task, on_start=on_start, on_wait=lambda why: order.on_step(f"{title} is queued: {why}"))
            try:
                outcome = self._with_retries(order, check, target, task, out)
            finally:
                started, clock = starts[0] if starts else (now(), time.monotonic())
                outcome.span = Span(lane=check.spec.lane, started=started, seconds=round(time.monotonic() - clock, 2))
        except CannotRun as error:
            is_default = not target.platform or target.lane is self._engines.default
            return CheckResult(
                name=check.name, status="skipped" if is_default else "unchecked", reason=redact(str(error))
            )
        except CommandFailed as error:
            outcome.status, outcome.reason, outcome.exit_code = "failed", str(error), error.exit_code
            outcome.cause = error.cause
            outcome.excerpt = _tail(log) if log.exists() else ""
        except (NightlyError, OSError) as error:
            return CheckResult(name=check.name, status="failed", reason=redact(f"could not be run: {error}"))
        outcome.log, outcome.stored_log = str(log), self._logs.upload(log)
        with contextlib.suppress(OSError):
            out.rmdir()
        if out.exists():
            outcome.out = str(out)
            baselines = Baselines(self._store.records, check, target.platform)
            outcome.junit = outcome.junit or suite.summarise(out, baselines, order.digest, order.last_good)
        self._commands.kernel_caches.save(job, check)
        self._remember(check, order.digest, target.platform, outcome)
        return outcome

    def _with_retries(
        self, order: CheckOrder, check: PlannedCheck, target: _Target, task: Task, out: Path
    ) -> CheckResult:
        task.log("")

        def one_try() -> CheckResult:
            shutil.rmtree(out, ignore_errors=True)  # an earlier try's JUnit files would count against this one
            if isinstance(check.spec, Benchmark):
                measurement = Measurement(target.lane, task, check.spec, self._commands.state, self._chosen_baseline)
                return measurement.compare(
                    target.reference, order.baseline(check.name) if target.is_native else None, out
                )
            if check.spec.fails_on_new:
                return self._suite(order, check, target, task).run(out)
            with allocated(target.lane, task, [target.reference]) as run:
                return CheckResult(name=check.name, status="passed", exit_code=run(out).code)

        failures: list[CommandFailed] = []
        while len(failures) <= check.spec.retries:
            if failures:
                task.log(f"nightly: try {len(failures)} failed ({failures[-1]}); trying again\n")
            try:
                outcome = past_cluster_faults(one_try, task)
            except CommandFailed as error:
                failures.append(error)
                continue
            except CannotRun as error:
                if not failures:
                    raise
                task.log(redact(f"nightly: it cannot run again ({error}), so its failure stands\n"))
                break
            outcome.name = check.name
            if failures and outcome.status == "passed":
                outcome.flaky, outcome.reason = True, f"flaky: passed on try {len(failures) + 1}"
            return outcome
        raise failures[-1]

    def _suite(self, order: CheckOrder, check: PlannedCheck, target: _Target, task: Task) -> suite.Suite:
        return suite.Suite(
            lane=target.lane,
            task=task,
            state=self._commands.state,
            baselines=Baselines(self._store.records, check, target.platform),
            digest=order.digest,
            last_good=order.last_good,
            reference_of=lambda digest: self._target(replace(order, digest=digest), check, target.platform).reference,
            rebaseline=self._rebaseline,
        )

    def _remember(self, check: PlannedCheck, digest: str, platform: str | None, outcome: CheckResult) -> None:
        if check.is_benchmark and self._chosen_baseline:
            return
        with only_warning("remember a verdict"):
            outcome.required = check.spec.required
            verdict_ids = [] if check.tests else _verdict_ids(check, digest, platform)  # a part settles nothing
            for verdict_id in verdict_ids if outcome.status == "passed" else verdict_ids[:1]:
                self._store.records.note_verdict(verdict_id, outcome, check.spec.lane)
            # A regression that rejects nothing is not worth measuring again each night.
            is_settled = outcome.status == "passed" or (outcome.status == "regressed" and not check.spec.required)
            if is_settled and not check.spec.always:
                self._store.records.remember(digest, _definition(check, platform), outcome)


def _first_platform(job: Job) -> str:
    return job.build.platforms[0] if job.build else native_platform()


def _several_platforms(job: Job) -> tuple[str, ...]:
    return job.build.platforms if job.build and len(job.build.platforms) > 1 else ()


def _definition(check: PlannedCheck, platform: str | None) -> str:
    return fingerprint([check.definition, platform], len(check.definition)) if platform else check.definition


def _verdict_ids(check: PlannedCheck, digest: str, platform: str | None) -> list[str]:
    """Where a failure is noted: for the check's lane, and then as earlier releases did for every lane."""
    name = functools.partial(kinds.verdict_id, digest, check.name, platform, is_benchmark=check.is_benchmark)
    return list(dict.fromkeys([name(lane=check.spec.lane), name()]))


def _with_its_rules(check: PlannedCheck, platform: str | None, outcome: CheckResult) -> CheckResult:
    """Applies `required` and `allow-skip`, in which cells that share an outcome may differ."""
    outcome = outcome.model_copy()
    outcome.name, outcome.platform, outcome.required = check.name, platform, check.spec.required
    outcome.lane, outcome.fail_on = check.spec.lane, check.spec.fail_on
    if outcome.status in _NOT_RUN and check.spec.required and not check.spec.allow_skip:
        outcome.status = "failed"
        outcome.reason = f"cannot run: {outcome.reason}; `allow-skip: true` lets it be skipped"
    outcome.rejects = check.spec.required and outcome.status not in _HARMLESS
    return outcome


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (64 << 10)))
        lines = deque(file, maxlen=_EXCERPT_LINES)
    return printable("\n".join(line.decode(errors="replace").rstrip()[:400] for line in lines))
