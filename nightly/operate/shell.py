"""Runs `nightly shell`: finds where a recorded night failed, and opens a shell there. It stores nothing."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightly.build import shell as step_shell
from nightly.build.failed_step import FailedStep
from nightly.build.model import BuildOrder, BuiltImage
from nightly.build.runner import BuildRunner
from nightly.check import shell as check_shell
from nightly.check.command import Commands
from nightly.check.local import DockerLanes
from nightly.config.model import Check
from nightly.engine.containers import RUN_VARIABLE, Containers
from nightly.engine.progress import without_mounts
from nightly.night.workspace import Workspace
from nightly.plan.model import Build, Job, PlannedCheck
from nightly.plan.recipe import native_platform
from nightly.plan.tree import Snapshots
from nightly.records.inputs import built_from
from nightly.records.record import CheckResult, Record, Result
from nightly.support.errors import UsageError, logger, unknown
from nightly.support.state import State

_ANY_SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash; exec sh")


@dataclass(frozen=True)
class ShellRequest:
    """Where to open a shell. What is left out is taken from the cell's newest failure."""

    cell: str
    image: str | None
    check: str | None
    night: str | None
    command: Sequence[str]  # to run in place of a shell


def open_shell(space: Workspace, request: ShellRequest, say: Callable[[str], None]) -> int:
    """Gives the exit code of the shell, or of the command."""
    night, results = space.records().night_with(request.cell, request.image, request.night)
    # A hold has replaced the result that failed.
    held = {result.job_id for result in results if result.held and result.good}
    replaced = [result for result in night.attempts if result.job_id in held and not result.purpose]
    result = _chosen([*replaced, *results], request.check)
    job = _planned(space, night, result)
    with _scratch_state(space.state) as state:
        shell = _Shell(space, state, night, result, job, request.command or _ANY_SHELL, say)
        if result.digest:
            return shell.in_image(result.digest, request.check)
        if not (result.failure and job.build):
            raise UsageError(f"{shell.where} was {result.status}, and has no image: {result.reason}")
        return shell.at_step(job.build, result.failure.step)


def _chosen(results: Sequence[Result], check: str | None) -> Result:
    """The first image that failed, or else the last one, which is built on the others."""
    if check:
        names = {outcome.name for result in results for outcome in result.outcomes}
        results = [result for result in results if check in (outcome.name for outcome in result.outcomes)]
        if not results:
            raise UsageError("--check: among those that ran, " + unknown("check", check, names))
    failed = (result for result in results if result.status == "failed" or _failed_check(result, check))
    return next(failed, results[-1])


def _failed_check(result: Result, name: str | None) -> CheckResult | None:
    failed = [outcome for outcome in result.outcomes if outcome.status in ("failed", "regressed")]
    named = [outcome for outcome in failed if name in (None, outcome.name)]
    return min(named, key=lambda outcome: not outcome.rejects, default=None)


def _planned(space: Workspace, night: Record, result: Result) -> Job:
    """The job with that night's commits and patches, and with the project's files as they are now."""
    plan = space.planner.plan(space.project.with_env(built_from(result, night.lock)), only_cell=result.cell)
    if result.job_id not in plan.jobs:
        raise UsageError(f"the configuration no longer has {result.image} in {result.cell}")
    if plan.jobs[result.job_id].error:
        raise UsageError(f"{result.image} in {result.cell} cannot be planned: {plan.jobs[result.job_id].error}")
    return plan.jobs[result.job_id]


@contextlib.contextmanager
def _scratch_state(real: State) -> Iterator[State]:
    """A shell may stay open for hours, so it must not hold the state folder, which the next night needs."""
    roomy = real.folder if real.folder.is_dir() else None  # sources can be too large for /tmp
    with tempfile.TemporaryDirectory(prefix="shell-", dir=roomy, ignore_cleanup_errors=True) as folder:
        state = State(Path(folder))
        state.work.mkdir()
        state.slurm = real.slurm  # the nodes may share only that
        yield state


@dataclass(frozen=True)
class _Shell:
    space: Workspace
    state: State
    night: Record
    result: Result
    job: Job
    command: Sequence[str]
    say: Callable[[str], None]

    @property
    def where(self) -> str:
        return f"{self.result.image} in {self.result.cell} of night {self.night.lock.date}"

    @property
    def _platform(self) -> str:
        platforms = self.job.build.platforms if self.job.build else ()
        return platforms[0] if platforms and native_platform() not in platforms else native_platform()

    def at_step(self, build: Build, name: str) -> int:
        config, result = self.space.project.config, self.result
        is_edited = build.inputs.recipe != result.inputs.recipe
        step = FailedStep.find(build, self._platform, name, is_edited=is_edited)
        if is_edited:
            logger.warning("the image's recipe has changed since that night, and the shell has it as it is now")
        engine = Containers(self.state.owner)
        self.say(f"{self.where}, before the step {without_mounts(step.instruction.text)[:200]}")
        order = BuildOrder(
            build=build,
            parents=self._parents(),
            own_tag=result.own_tag or "",
            tag="",
            log=self.state.folder / "build.log",
            on_step=self.say,
            on_wait=self.say,
            last_spans=result.spans,
            cache_bust=result.cache_bust,
        )
        runner = BuildRunner(config, self.space.store, self.state, Snapshots(self.state.work), None)
        self._hint("step")
        return step_shell.open_shell(runner, order, step, engine, self.command)

    def _parents(self) -> dict[str, BuiltImage]:
        parents = {}
        for need in self.job.needs:
            # A result of an earlier release does not name its parents.
            parent = self.result.parents.get(need.image) or self.night.find(need)
            if not (parent and parent.digest and self.space.store.images.digest(need.image, parent.digest)):
                raise UsageError(f"{self.where} was built on a {need.image} that is gone; build that again")
            parents[need.image] = BuiltImage(parent.digest, parent.own_tag or "")
        return parents

    def in_image(self, digest: str, name: str | None) -> int:
        config, store = self.space.project.config, self.space.store
        if not store.images.digest(self.result.image, digest):
            raise UsageError(f"{self.where} has been pruned; `nightly build --night {self.night.lock.date}` builds it")
        failed = _failed_check(self.result, name)
        check = self._check(failed.name if failed else name)
        platform = (failed and failed.platform) or self._platform
        if store.registry and store.registry.children(self.result.image, digest):
            digest = store.registry.platform_digest(self.result.image, digest, platform)
        self.say(f"{self.where}, as the check {check.name} has it" if check.name else self.where)
        if failed:
            check = check.only(failed.new_failures)
        if check.name:
            self._hint("newly failed tests" if check.tests else "check")
        commands = Commands(config, store, self.state, Snapshots(self.state.work))
        image = store.images.reference(self.result.image, digest), platform
        lanes = DockerLanes(config, self.state)
        return check_shell.open_shell(commands, lanes, self.job, check, image, self.command, self.say)

    def _check(self, name: str | None) -> PlannedCheck:
        """With no name, it is one that has nothing, in the default lane."""
        if not name:
            return PlannedCheck("", Check(run=":"), None, "")
        for check in self.job.checks:
            if check.name == name:
                return check
        raise UsageError(f"the configuration has no check {name} for {self.result.image}")

    def _hint(self, what: str) -> None:
        if self.command is _ANY_SHELL:
            self.say(f'to run the {what} there: eval "${RUN_VARIABLE}"')
