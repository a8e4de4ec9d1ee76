"""Builds and checks images for a verdict alone, within the night's budget. Holds and bisections both do."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from nightly.config.lock import Lock, Versioned
from nightly.night.choosing import Work
from nightly.night.context import Context
from nightly.night.request import Options
from nightly.night.reuse import Reuse
from nightly.night.stages import run_jobs
from nightly.plan.model import Job, Plan, PlannedCheck
from nightly.plan.tree import Snapshots
from nightly.records import kinds
from nightly.records.kinds import Trial
from nightly.records.record import JobId, Record, Result
from nightly.records.records import Records
from nightly.records.store import Logs
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.text import fingerprint

T = TypeVar("T")


class OutOfBuilds(Exception):
    """The night's budget does not cover the next step."""


@dataclass(frozen=True)
class Budget:
    """A night's allowance of builds. Each spending is a document named `spent-DATE-COUNT-ID`."""

    records: Records
    date: str
    limit: int

    def spend(self, builds: int) -> None:
        """Books builds before they start, or raises OutOfBuilds."""
        if self._spent() + builds > self.limit:
            raise OutOfBuilds
        self.records.write(kinds.SPENT, f"{self.date}-{builds}-{uuid.uuid4().hex[:8]}", Versioned())
        # Of two machines that book at once, at least the later one sees both bookings here.
        if self._spent() > self.limit:
            raise OutOfBuilds

    def _spent(self) -> int:
        self.records.refresh()
        return sum(int(name.split("-")[2]) for name in self.records.named(kinds.SPENT, f"{self.date}-"))


def trial_work(plan: Plan, job_ids: set[JobId], checks_of: Callable[[Job], Iterable[PlannedCheck]]) -> Work:
    """These jobs and those that they need, without tags, and with the checks that `checks_of` chooses."""
    jobs = [replace(job, tags=(), moving_tags=(), checks=tuple(checks_of(job))) for job in plan.with_needs(job_ids)]
    return Work(plan, jobs, supporting=frozenset(job.id for job in jobs))


def required_checks(job: Job) -> tuple[PlannedCheck, ...]:
    """The checks that decide whether a job's image passes."""
    return tuple(check for check in job.checks if check.spec.required)


def run_again(check: PlannedCheck, occasion: str) -> PlannedCheck:
    """The check under another definition, for which no pass from before this occasion is remembered."""
    return replace(check, definition=fingerprint([check.definition, occasion], 16))


class Trials:
    """Runs trials, which are no part of any night, and remembers their verdicts in the scope `bisect`.

    The images go into `scope`. A hold's are in the real nights' scope, since the one that passes is then published.
    """

    def __init__(self, context: Context, scope: str, budget: Budget | None = None) -> None:
        self._context, self._budget = context, budget
        self._store = context.store.scoped(scope)
        self._verdicts = context.store.records.scoped(kinds.BISECT_SCOPE)
        self.known: dict[str, Trial] = {}  # by the trial's name
        self.built: dict[str, Result] = {}  # by digest
        self.builds = 0  # the trials that built anything
        self._width = 0

    def recall(self, name: str) -> Trial | None:
        """The verdict of a trial that this run or an earlier one has made."""
        if name not in self.known and (stored := self._verdicts.read(kinds.TRIAL, name)):
            self.known[name] = stored
        return self.known.get(name)

    def is_new(self, name: str, job: Job) -> bool:
        """Whether the trial of this job can be made, and has not been."""
        return bool(job.build) and not self.recall(name)

    def remember(self, name: str, trial: Trial) -> None:
        """Stores a verdict, so that the same trial is not made again after an interruption."""
        self.known[name] = trial
        self._verdicts.write(kinds.TRIAL, name, trial)

    def preview(self, work: Work) -> dict[JobId, Result]:
        """Which of the work's images exist, and which would be built."""
        return Reuse(self._store, work).preview().results

    def pay_for(self, previews: Mapping[T, Iterable[Result]]) -> list[T]:
        """Books each trial's builds in turn, and lists those that the budget covers. For none it raises OutOfBuilds."""
        paid: list[T] = []
        try:
            for trial, preview in previews.items():
                builds = sum(result.status == "build" for result in preview)
                if builds and self._budget:
                    self._budget.spend(builds)
                paid.append(trial)
        except OutOfBuilds:
            if not paid:
                raise
        return paid

    def run(self, work: Work, options: Options) -> Record:
        """Builds and checks the jobs."""
        state, observer, make_engine = self._context.state, self._context.observer, self._context.make_engine
        record = run_jobs(self._store, state, work, options, observer, recorded=False, make_engine=make_engine)
        stop.check()
        self.builds += len({result.cell for result in record.images if result.spans})
        self.built |= {result.digest: result for result in record.images if result.digest and result.spans}
        return record

    def width(self, work: Work) -> int:
        """How many trials of this work's last image can be built at once, each on a builder of its own."""
        context, build = self._context, work.jobs[-1].build
        if build and not self._width:
            with context.state.scratch() as folder:
                logs = Logs(self._store, context.state, work.plan.lock.date, "")
                config = work.plan.project.config
                engine = context.make_engine(config, self._store, context.state, Options(), Snapshots(folder), logs)
                self._width = engine.builds.count_builders(build.platforms[0])
        return self._width or 1

    def run_side_by_side(self, works: Sequence[Work], options: Options) -> list[list[Result]]:
        """Runs trials of one cell in one run, in which each has a cell of its own. It gives each trial's results."""
        if len(works) <= 1:
            return [self.run(work, options).images for work in works]
        jobs, numbers = [], {}
        for number, work in enumerate(works):
            for job in work.jobs:
                cell = replace(job.cell, name=f"{job.cell.name}.{number + 1}")
                numbers[cell.name] = number
                jobs.append(replace(job, cell=cell, needs=tuple(JobId(cell.name, need.image) for need in job.needs)))
        plan = replace(works[0].plan, jobs={**works[0].plan.jobs, **{job.id: job for job in jobs}})
        results: list[list[Result]] = [[] for _ in works]
        for result in self.run(Work(plan, jobs, supporting=frozenset(job.id for job in jobs)), options).images:
            number = numbers[result.cell]
            result.cell = works[number].jobs[0].cell.name
            results[number].append(result)
        return results

    def leave_to_prune(self, results: list[Result]) -> None:
        """Records trials in the scope `bisect`, so that prune knows their images, and spares the verdicts for now."""
        self._verdicts.add_run(Record(lock=Lock.at(now()), images=results))
