"""Gives each check and benchmark of an image its verdict: remembered, or by running it."""

import contextlib
import functools
import itertools
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nightly.check import benchmark
from nightly.check.benchmark import Measurement
from nightly.check.command import CommandFailed, Commands
from nightly.check.model import CheckOrder
from nightly.config.model import Benchmark, PoolMember
from nightly.plan.model import Job, PlannedCheck
from nightly.records.logs import Logs
from nightly.records.record import CheckResult, JobId, Span
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import CannotRun, NightlyError
from nightly.support.log import only_warning
from nightly.support.once import Once
from nightly.support.secrets import redact
from nightly.support.text import fingerprint, printable

# What a processor runs besides its own platform. Nothing is checked under emulation, which is slow and has no GPU.
_ALSO_RUNS = {"linux/amd64": ("linux/amd64/", "linux/386"), "linux/arm64": ("linux/arm/",)}
WAYS_OUT = (
    "Run the night where the check can run, or name such an engine in DOCKER_HOST or build.builders. To tag untested "
    "images instead, give the check `allow-skip: true`; `-c configurations/no-gpu.yml` does that in the shipped recipes"
)


class PlatformEngine(NamedTuple):
    """An engine that can run a platform."""

    commands: Commands
    is_native: bool  # it would choose this platform from an index by itself


class PlatformEngines:
    """The default engine, and the Docker engines behind the pool's builders."""

    def __init__(
        self, default: Commands, members: Sequence[PoolMember], endpoints_of: Callable[[str], list[str]]
    ) -> None:
        """`endpoints_of` lists the Docker engines that a builder runs on."""
        self._default, self._members, self._endpoints_of = default, members, endpoints_of
        self._endpoints: Once[list[str]] = Once()
        self._commands: Once[Commands] = Once()

    def for_platform(self, platform: str) -> PlatformEngine:
        """Returns the first engine that runs the platform, and raises CannotRun if there is none."""
        wanted, problems = platform.removesuffix("/v8"), []
        for commands, member in self._candidates(wanted):
            try:
                own = commands.engine().platform
            except NightlyError as error:
                problems.append(f"{member.name if member else 'this machine'}: {error}")
                continue
            listed = member is not None and platform in member.platforms
            if own == wanted or (listed and wanted.startswith(_ALSO_RUNS.get(own, ()))):
                return PlatformEngine(commands, is_native=own == wanted)
        advice = "; ".join(problems) or "add a builder on one to build.builders"
        raise CannotRun(f"no Docker engine runs {platform} ({advice})")

    def require_default(self, platform: str) -> None:
        """Raises CannotRun unless the default engine's processor runs the platform."""
        own, wanted = self._default.engine().platform, platform.removesuffix("/v8")
        if not (own == wanted or wanted.startswith(_ALSO_RUNS.get(own, ()))):
            raise CannotRun(f"the Docker engine is {own}, and does not run {platform}")

    def _candidates(self, wanted: str) -> Iterator[tuple[Commands, PoolMember | None]]:
        yield self._default, None
        for member in self._members:
            if not member.platforms or wanted in (listed.removesuffix("/v8") for listed in member.platforms):
                for endpoint in self._endpoints(member.name, functools.partial(self._endpoints_of, member.name)):
                    yield self._commands(endpoint, functools.partial(self._default.on_engine, endpoint)), member


_EXCERPT_LINES = 25
_NOT_RUN = ("skipped", "unchecked")
_HARMLESS = ("passed", *_NOT_RUN)


@dataclass(frozen=True)
class _Target:
    """What a check runs in, and on which engine."""

    commands: Commands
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

        With `rebaseline`, they are measured anew, and that is remembered.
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
                commands = self._engines.for_platform(platform).commands if platform else self._commands
                if not (digest and commands is self._commands and self._remembered(check, digest, None)):
                    commands.require_lane(check)
                if job.build and not platform:
                    self._engines.require_default(job.build.platforms[0])
            except CannotRun as error:
                raise CannotRun(f"the check {check.name} of {job.name} cannot run: {error}\n{WAYS_OUT}") from None

    def start(self, order: CheckOrder) -> list[Future[list[CheckResult]]]:
        """Starts all of a job's checks and benchmarks, each as soon as those that it comes after have passed."""
        verdicts: Once[CheckResult] = Once(keep_errors=True)
        by_name = {check.name: check for check in order.job.checks if not check.is_benchmark}

        def verdict(check: PlannedCheck, platform: str | None) -> CheckResult:
            def decide() -> CheckResult:
                earlier = [verdict(by_name[name], platform) for name in check.spec.after if name in by_name]
                outcome = self._outcome(order, check, platform, earlier)
                if outcome.status in _NOT_RUN:
                    outcome = self._earlier_failure(check, order.digest, platform, outcome) or outcome
                outcome = _judged(check, platform, outcome)
                if check.is_benchmark and outcome.status != "passed":  # so that the next night has the same
                    outcome.baseline = outcome.baseline or order.baseline(check.name)
                return outcome

            return verdicts((check.is_benchmark, check.name, platform), decide)

        def on_all_platforms(check: PlannedCheck) -> list[CheckResult]:
            found = stop.in_parallel(functools.partial(verdict, check), _several_platforms(order.job))
            if all(outcome.status == "unchecked" for outcome in found):
                # The image has one platform, or else would pass with nothing run. The default engine decides.
                return [verdict(check, None), *found]
            return found

        return [stop.spawn(functools.partial(on_all_platforms, check)) for check in order.job.checks]

    def _outcome(
        self, order: CheckOrder, check: PlannedCheck, platform: str | None, earlier: list[CheckResult]
    ) -> CheckResult:
        if known := self._remembered(check, order.digest, platform):
            return known
        try:
            target = self._target(order, platform)
        except CannotRun as error:
            return CheckResult(name=check.name, status="unchecked", reason=str(error))
        # A pass that names no platform was on the default engine.
        if target.commands is self._commands and (known := self._remembered(check, order.digest, None)):
            return known
        if broken := [other.name for other in earlier if other.status not in _HARMLESS]:
            return CheckResult(name=check.name, status="blocked", reason=f"{broken[0]} did not pass")
        if not_run := [other for other in earlier if other.status != "passed"]:
            first = not_run[0]
            return CheckResult(name=check.name, status=first.status, reason=f"{first.name} was {first.status}")
        key = order.digest, check.name, check.definition, platform
        return self._outcomes(key, lambda: self._perform(order, check, target))

    def _earlier_failure(
        self, check: PlannedCheck, digest: str, platform: str | None, skip: CheckResult
    ) -> CheckResult | None:
        """A failure outlives a skip, even if the check has been edited since."""
        failure = self._store.records.failure(digest, _name_id(check, platform))
        if failure:
            failure.remembered, failure.span = True, None
            failure.reason += f", when it last ran in this image; it cannot run now: {skip.reason}"
        return failure

    def _target(self, order: CheckOrder, platform: str | None) -> _Target:
        image, digest, registry = order.job.name, order.digest, self._store.registry
        if not platform:
            return _Target(self._commands, self._store.images.reference(image, digest))
        engine = self._engines.for_platform(platform)
        if registry and not engine.is_native:
            digest = registry.platform_digest(image, digest, platform)
        return _Target(engine.commands, self._store.images.reference(image, digest), engine.is_native, platform)

    def _remembered(self, check: PlannedCheck, digest: str, platform: str | None) -> CheckResult | None:
        if check.is_benchmark and (self._chosen_baseline or self._rebaseline):
            return None
        key = digest, _definition(check, platform)
        known = self._passes(key, lambda: self._store.records.remembered(*key))
        if known:
            known.remembered, known.span = True, None
        return known

    def _perform(self, order: CheckOrder, check: PlannedCheck, target: _Target) -> CheckResult:
        job, kind = order.job, "benchmark" if check.is_benchmark else "check"
        title = f"{kind} {check.name}" + (f" on {target.platform}" if target.platform else "")
        log, out = (self._logs.path(job.id, re.sub("[ /]", "-", title) + ending) for ending in (".log", ""))
        outcome = CheckResult(name=check.name, status="passed")
        try:
            with target.commands.slot(check, target.reference) as gpu:
                order.on_step(title)
                started, clock = now(), time.monotonic()
                try:
                    outcome = self._with_retries(order, check, target, gpu, log, out)
                finally:
                    seconds = round(time.monotonic() - clock, 2)
                    outcome.span = Span(lane=check.spec.lane, started=started, seconds=seconds)
        except CannotRun as error:
            is_default = target.commands is self._commands
            return CheckResult(name=check.name, status="skipped" if is_default else "unchecked", reason=str(error))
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
            outcome.out, outcome.junit = str(out), benchmark.junit_counts(out)
        self._commands.kernel_caches.save(job, check)
        self._remember(check, order.digest, target.platform, outcome)
        return outcome

    def _with_retries(
        self, order: CheckOrder, check: PlannedCheck, target: _Target, gpu: str | None, log: Path, out: Path
    ) -> CheckResult:
        write = functools.partial(self._logs.append, log)
        write("")

        def one_try() -> CheckResult:
            with target.commands.with_caches(order.job, check, target.reference, gpu, write) as run:
                if isinstance(check.spec, Benchmark):
                    measurement = Measurement(target.commands, check, run, write, self._chosen_baseline)
                    baseline = order.baseline(check.name) if target.is_native else None
                    return measurement.compare(check.spec, target.reference, baseline, out)
                return CheckResult(name=check.name, status="passed", exit_code=run(target.reference, out))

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

    def _remember(self, check: PlannedCheck, digest: str, platform: str | None, outcome: CheckResult) -> None:
        if check.is_benchmark and self._chosen_baseline:
            return
        with only_warning("remember a verdict"):
            self._store.records.note_verdict(digest, _name_id(check, platform), outcome)
            # A regression that rejects nothing is not worth measuring again each night.
            if outcome.status == "passed" or (outcome.status == "regressed" and not check.spec.required):
                self._store.records.remember(digest, _definition(check, platform), outcome)


def _several_platforms(job: Job) -> tuple[str, ...]:
    return job.build.platforms if job.build and len(job.build.platforms) > 1 else ()


def _definition(check: PlannedCheck, platform: str | None) -> str:
    return fingerprint([check.definition, platform], len(check.definition)) if platform else check.definition


def _name_id(check: PlannedCheck, platform: str | None) -> str:
    return fingerprint([check.is_benchmark, check.name, platform], 16)


def _judged(check: PlannedCheck, platform: str | None, outcome: CheckResult) -> CheckResult:
    """Applies `required` and `allow-skip`, in which cells that share an outcome may differ."""
    outcome = outcome.model_copy()
    outcome.name, outcome.platform, outcome.required = check.name, platform, check.spec.required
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
