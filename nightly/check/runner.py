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

    def _candidates(self, wanted: str) -> Iterator[tuple[Commands, PoolMember | None]]:
        yield self._default, None
        for member in self._members:
            if not member.platforms or wanted in (listed.removesuffix("/v8") for listed in member.platforms):
                for endpoint in self._endpoints(member.name, functools.partial(self._endpoints_of, member.name)):
                    yield self._commands(endpoint, functools.partial(self._default.on_engine, endpoint)), member


_EXCERPT_LINES = 25
_HARMLESS = ("passed", "skipped", "unchecked")


@dataclass(frozen=True)
class _Target:
    """What a check runs in, and on which engine."""

    commands: Commands
    reference: str
    baseline: str | None
    platform: str | None = None  # for an image of several


class CheckRunner:
    """Runs each check at most once for each image, and not at all where the store remembers a pass."""

    def __init__(
        self, store: Store, commands: Commands, engines: PlatformEngines, logs: Logs, *, chosen_baseline: bool
    ) -> None:
        """With `chosen_baseline`, benchmarks are compared with an image that the user named, so none is remembered."""
        self._store, self._commands, self._logs = store, commands, logs
        self._engines, self._chosen_baseline = engines, chosen_baseline
        self._passes: Once[CheckResult | None] = Once()
        self._outcomes: Once[CheckResult] = Once(keep_errors=True)

    def prepare(self, jobs: list[Job], digests: Mapping[JobId, str | None]) -> None:
        """Copies the files of the checks that will run, and reaches the engine if one of them may not be skipped."""

        def needs_engine(job: Job) -> bool:
            digest = digests[job.id]
            platforms = [None, *_several_platforms(job)]
            to_run = [c for c in job.checks if not (digest and any(self._remembered(c, digest, p) for p in platforms))]
            for check in job.checks if len(platforms) > 1 else to_run:
                self._commands.prepare(check)
            return any(check.spec.required and not check.spec.allow_skip for check in to_run)

        if any(stop.in_parallel(needs_engine, jobs)):
            self._commands.engine()

    def start(self, order: CheckOrder) -> list[Future[list[CheckResult]]]:
        """Starts all of a job's checks and benchmarks, each as soon as those that it comes after have passed."""
        verdicts: Once[CheckResult] = Once(keep_errors=True)
        by_name = {check.name: check for check in order.job.checks if not check.is_benchmark}

        def verdict(check: PlannedCheck, platform: str | None) -> CheckResult:
            def decide() -> CheckResult:
                earlier = [verdict(by_name[name], platform) for name in check.spec.after if name in by_name]
                return _judged(check, platform, self._outcome(order, check, platform, earlier))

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

    def _target(self, order: CheckOrder, platform: str | None) -> _Target:
        image, digest, registry = order.job.name, order.digest, self._store.registry
        if not platform:
            return _Target(self._commands, self._store.images.reference(image, digest), order.baseline)
        engine, baseline = self._engines.for_platform(platform), order.baseline
        if registry and not engine.is_native:
            digest, baseline = registry.platform_digest(image, digest, platform), None
        return _Target(engine.commands, self._store.images.reference(image, digest), baseline, platform)

    def _remembered(self, check: PlannedCheck, digest: str, platform: str | None) -> CheckResult | None:
        if check.is_benchmark and self._chosen_baseline:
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
            # A builder's engine need not have a GPU, so what it cannot run rejects nothing.
            is_default = target.commands is self._commands
            return CheckResult(name=check.name, status="skipped" if is_default else "unchecked", reason=str(error))
        except CommandFailed as error:
            outcome.status, outcome.reason, outcome.exit_code = "failed", str(error), error.exit_code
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
                    return measurement.compare(check.spec, target.reference, target.baseline, out)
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
        # A regression that does not reject becomes the next baseline, so it could not be measured again.
        settled = outcome.status == "passed" or (outcome.status == "regressed" and not check.spec.required)
        if settled and not (check.is_benchmark and self._chosen_baseline):
            with only_warning("remember a pass"):
                self._store.records.remember(digest, _definition(check, platform), outcome)


def _several_platforms(job: Job) -> tuple[str, ...]:
    return job.build.platforms if job.build and len(job.build.platforms) > 1 else ()


def _definition(check: PlannedCheck, platform: str | None) -> str:
    return fingerprint([check.definition, platform], len(check.definition)) if platform else check.definition


def _judged(check: PlannedCheck, platform: str | None, outcome: CheckResult) -> CheckResult:
    """Applies `required` and `allow-skip`, in which cells that share an outcome may differ."""
    outcome = outcome.model_copy()
    outcome.name, outcome.platform, outcome.required = check.name, platform, check.spec.required
    if outcome.status == "skipped" and check.spec.required and not check.spec.allow_skip:
        outcome.status = "failed"
        outcome.reason = f"cannot run: {outcome.reason}; `allow-skip: true` lets it be skipped"
    outcome.rejects = check.spec.required and outcome.status not in _HARMLESS
    return outcome


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (64 << 10)))
        lines = deque(file, maxlen=_EXCERPT_LINES)
    return printable("\n".join(line.decode(errors="replace").rstrip()[:400] for line in lines))
