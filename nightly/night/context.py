"""What every part of a night works with, and the one way from inputs to an attempt."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from nightly.attempt.engine import MakeEngine, docker_engine
from nightly.attempt.executor import Executor
from nightly.attempt.model import Attempt, Observer, Options
from nightly.config.lock import Lock, night_name
from nightly.night.journal import Journal
from nightly.night.mover import Mover, WithCommit
from nightly.night.workspace import Workspace
from nightly.plan.model import Job, Plan, PlannedCheck
from nightly.records.history import generation_of
from nightly.records.inputs import Inputs
from nightly.records.loading import load_history
from nightly.records.record import Generation, JobId, Purpose, generation_mark
from nightly.resolve import upstream
from nightly.resolve.lock import with_commit
from nightly.support.clock import now

ChooseChecks = Callable[[Job], Iterable[PlannedCheck]]


class Outside(NamedTuple):
    """The engine and the upstreams' histories, which a test can replace."""

    make_engine: MakeEngine
    with_commit: WithCommit
    commits_between: Callable[[str, str, str], list[upstream.Commit]]


REAL = Outside(docker_engine, with_commit, upstream.commits_between)


def required_checks(job: Job) -> list[PlannedCheck]:
    """The checks that decide whether a job's image passes."""
    return [check for check in job.checks if check.spec.required]


class Context:
    """A night's plan, the real nights' history as it was at the start, the executor, and the run's record."""

    def __init__(
        self,
        space: Workspace,
        plan: Plan,
        options: Options,
        observer: Observer,
        outside: Outside,
        cells: Collection[str] | None = None,
    ) -> None:
        self.store, self.state, self.planner = space.store, space.state, space.planner
        self.plan, self.observer, self.outside = plan, observer, outside
        self.config, self.date = plan.project.config, plan.lock.date
        self.mover = Mover(self.config.sources, outside.with_commit)
        jobs = plan.around(cells or plan.cell_names)
        self.history = self.scopes_history = load_history(self.store.scoped(""), jobs, dates=[self.date])
        if self.store.scope:
            self.scopes_history = load_history(self.store, jobs, dates=[self.date])
        self.journal = Journal(self.store.records, plan.lock)
        # What this night has published comes last, and so first.
        published = sorted(self.history.published, key=lambda good: (good.date == self.date, good.written or good.time))
        preferred = [good.result for good in published if good.date == self.date or self.history.may_hold(good)]
        self.executor = Executor(
            self.store, self.state, plan, self.history, options, observer, outside.make_engine, self.journal, preferred
        )

    def newest_generation(self, job_id: JobId) -> Generation:
        """The newest that has passed in any cell with this build. A mistyped year does not count."""
        until = max(self.date, night_name(now()))
        return self.history.generation(job_id, self.plan.sharers(job_id), until) or Generation(night=self.date)

    def generations(self, job_id: JobId) -> dict[str, Generation]:
        """For each image of the job's cell, the generation with which this job last passed, or else that image."""
        generations = {}
        for image in self.config.images:
            other = JobId(job_id.cell, image)
            if other in self.plan.jobs:
                good = self.history.newest(other)
                is_usable = good and good.refreshed <= max(self.date, night_name(now()))
                generations[image] = generation_of(good) if good and is_usable else self.newest_generation(other)
        if good := self.history.newest(job_id):
            for image, under in good.result.parent_generations.items():
                is_withdrawn = self.history.has_mark(generation_mark(JobId(job_id.cell, image), under))
                if under.suffix != generations.get(image, under).suffix and not is_withdrawn:
                    generations[image] = under
        return generations

    def jobs(self, lock: Lock, job_ids: Collection[JobId]) -> list[Job]:
        """These jobs of one cell, after those that they need, as they are with this lock."""
        cell = next(iter(job_ids)).cell
        if lock == self.plan.lock.for_cell(cell):
            return self.plan.with_needs(set(job_ids))
        return list(map(self._with_its_caches, self.planner.plan(lock, only_cell=cell).with_needs(set(job_ids))))

    def _with_its_caches(self, job: Job) -> Job:
        """A shared build's caches go by the first cell that has it, which a plan of one cell cannot know."""
        usual = self.plan.jobs[job.id].build
        if not (job.build and usual) or usual.cell.name == job.cell.name:
            return job
        return replace(job, build=replace(job.build, cell=usual.cell, cache_keys=usual.cache_keys))

    def attempt(
        self, inputs: Inputs, targets: Collection[JobId], purpose: Purpose = "", checks: ChooseChecks | None = None
    ) -> Attempt:
        """These jobs of one cell on these inputs. What gets no tag has only its required checks, unless told."""
        jobs = []
        for job in self.jobs(inputs.lock, targets):
            is_published = job.id in targets and not purpose
            jobs.append(job if is_published else replace(job, checks=tuple((checks or required_checks)(job))))
        return Attempt(inputs, jobs, targets, purpose)

    def attempts(self, chosen: Mapping[JobId, Inputs], purpose: Purpose = "") -> list[Attempt]:
        """The attempts for one cell's jobs: as a rule one, and more where their inputs differ."""
        distinct: list[Inputs] = []
        for inputs in chosen.values():
            if inputs not in distinct:
                distinct.append(inputs)
        return [self.attempt(one, [job for job in chosen if chosen[job] == one], purpose) for one in distinct]
