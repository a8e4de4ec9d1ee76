"""Tries one lock for one symptom, under the scope `bisect`: it tags nothing, and remembers its verdict."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from nightly.config.lock import Lock
from nightly.night.choosing import Work
from nightly.night.request import Options
from nightly.night.reuse import Reuse
from nightly.plan.model import Job
from nightly.records import kinds
from nightly.records.kinds import BISECT_SCOPE
from nightly.records.notes import Symptom, Trial, Verdict
from nightly.records.record import JobId, Result
from nightly.recover.context import Budget, Context, OutOfBuilds
from nightly.recover.history import NOT_THE_CODE, fault_of_the_code, step_number
from nightly.support.errors import NightlyError, UsageError
from nightly.support.text import fingerprint


class Afresh(NamedTuple):
    """What a trial does again, although the store has it."""

    check: bool = False
    keys: tuple[str, ...] = ()  # of builds


AS_STORED = Afresh()


class Trials:
    """Tests locks for one symptom."""

    def __init__(self, context: Context, symptom: Symptom, spend: Callable[[int], None] = lambda builds: None) -> None:
        """`spend` is told how many images a trial is about to build, and may raise to prevent that."""
        self._context, self._store, self._spend = context, context.store.scoped(BISECT_SCOPE), spend
        self.symptom = symptom
        self.baseline: str | None = None  # what a benchmark is compared with
        self.failing_step: str | None = None  # a build that fails elsewhere has another fault
        self.builds = 0
        self.witnessed_good = False

    def work_for(self, lock: Lock, afresh: Afresh = AS_STORED) -> Work:
        """The image and what it needs, with only the check in question."""
        plan, symptom = self._context.planner.plan(lock), self.symptom
        if symptom.job_id not in plan.jobs:
            raise UsageError(f"the configuration no longer has {symptom.job_id.image} in {symptom.job_id.cell}")

        def bare(job: Job) -> Job:
            checks = [
                replace(check, spec=check.spec.model_copy(update={"required": True, "allow_skip": False}))
                for check in job.checks
                if (job.id, check.name, check.is_benchmark) == (symptom.job_id, symptom.check, symptom.is_benchmark)
            ]
            if job.build and job.id == symptom.job_id and symptom.check and not checks:
                raise UsageError(f"the configuration no longer has {symptom.check} for {job.name}")
            if afresh.check:  # under another definition no pass is remembered
                checks = [replace(p, definition=fingerprint([p.definition, symptom.seen], 16)) for p in checks]
            return replace(job, tags=(), moving_tags=(), checks=tuple(checks))

        jobs = [bare(job) for job in plan.with_needs({symptom.job_id})]
        return Work(plan, jobs, frozenset(afresh.keys), supporting=frozenset(job.id for job in jobs))

    def keys(self, lock: Lock) -> list[str]:
        """The keys of the image and of those that it needs."""
        return [job.build.key for job in self.work_for(lock).jobs if job.build]

    def exists(self, lock: Lock) -> bool:
        """Whether the lock's image is built already."""
        return bool(self._preview(self.work_for(lock))[-1].digest)

    def is_kept(self, result: Result) -> bool:
        """Whether the result's image still exists."""
        return bool(result.digest and self._store.images.digest(result.image, result.digest))

    def remember(self, lock: Lock, trial: Trial) -> None:
        """Stores a verdict that a night has already paid for."""
        self._store.records.write(kinds.TRIAL, self._name(self.work_for(lock).jobs[-1], AS_STORED), trial)

    def trial(self, lock: Lock, afresh: Afresh = AS_STORED) -> Trial:
        """The verdict of a lock: remembered, or by building and checking it."""
        work = self.work_for(lock, afresh)
        if not work.jobs[-1].build:
            return Trial(verdict="skip")
        name = self._name(work.jobs[-1], afresh)
        if known := self._store.records.read(kinds.TRIAL, name):
            return known
        self._spend(sum(result.status == "build" for result in self._preview(work)))
        results = self._context.try_out(work, Options(against=self.baseline), self._store).images
        self.builds += any(result.spans for result in results)
        for result in results:
            if result.failure and result.failure.cause in NOT_THE_CODE:
                raise NightlyError(f"bisect stopped: {result.reason}\nRun it again to go on from here")
        trial = self._judge(results[-1])
        self._store.records.write(kinds.TRIAL, name, trial)
        return trial

    def test(self, lock: Lock, label: str, afresh: Afresh = AS_STORED) -> Verdict:
        """Tries a lock and says so. A build that fails at another step cannot be tested."""
        trial = self.trial(lock, afresh)
        self.witnessed_good |= trial.verdict == "good" and trial.witnessed
        elsewhere = trial.verdict == "bad" and self.failing_step not in (None, trial.step)
        verdict = "skip" if elsewhere else trial.verdict
        self._context.observer.say(f"bisect: {label}: {'cannot be tested' if verdict == 'skip' else verdict}")
        return verdict

    def _name(self, job: Job, afresh: Afresh) -> str:
        key, definitions = job.build and job.build.key, [check.definition for check in job.checks]
        return fingerprint([key, definitions, self.baseline, self.symptom.seen, afresh])

    def _preview(self, work: Work) -> list[Result]:
        return list(Reuse(self._store, work).preview().results.values())

    def _judge(self, result: Result) -> Trial:
        if not self.symptom.check:
            verdict: Verdict = "good" if result.digest else "bad" if result.status == "failed" else "skip"
            step = step_number(result.failure)
            return Trial(verdict=verdict, step=step, digest=result.digest, witnessed=bool(result.spans))
        if not (outcome := self.symptom.outcome(result)):
            return Trial(verdict="skip")
        if outcome.status in ("failed", "unchecked") and not outcome.span:
            raise NightlyError(f"bisect stopped: {outcome.name} {outcome.reason}")
        verdict = "bad" if outcome.status == self.symptom.status else "skip" if outcome.status == "failed" else "good"
        return Trial(verdict=verdict, reference=result.reference, digest=result.digest, witnessed=bool(result.spans))


class HoldTrials:
    """The trials of one night."""

    def __init__(self, context: Context, lock: Lock, options: Options, budget: Budget) -> None:
        self._context, self._lock, self._options, self._budget = context, lock, options, budget
        self._stored = context.store.records.scoped(BISECT_SCOPE)
        self._known: dict[str, Trial] = {}
        self.built: dict[str, Result] = {}  # by digest

    def learn(self, job: Job, symptom: Symptom) -> None:
        """Notes a failure that the night itself has seen."""
        self._known[self._name(job)] = Trial(passed=False, symptom=symptom)

    def verdict(self, symptom: Symptom, view: Lock) -> Trial:
        """Whether the image that has this symptom passes with this lock. A fault of the machine is raised."""
        work = self._work({symptom.job_id: view})
        job = work.jobs[-1]
        if not job.build:
            return Trial(passed=False)
        if not self._recall(job):
            self._budget.spend(sum(result.status == "build" for result in self._preview(work).values()))
            if faults := self._run(work, {job.id: symptom}):
                raise NightlyError(faults[0])
        return self._known[self._name(job)]

    def try_together(self, symptoms: Mapping[JobId, Symptom], views: Mapping[JobId, Lock]) -> None:
        """Tries jobs of different cells side by side, as many as the budget covers. `verdict` then knows them."""
        work = self._work(views)
        preview, chosen = self._preview(work), []
        for job in (job for job in work.jobs if job.id in views and job.build and not self._recall(job)):
            try:
                self._budget.spend(sum(r.status == "build" for r in preview.values() if r.cell == job.cell.name))
            except OutOfBuilds:
                break
            chosen.append(job.id)
        if chosen:
            self._run(self._work({job_id: views[job_id] for job_id in chosen}), {id_: symptoms[id_] for id_ in chosen})

    def _work(self, views: Mapping[JobId, Lock]) -> Work:
        lock = self._lock
        for job_id, view in views.items():
            lock = lock.with_cell(job_id.cell, view)
        plan = self._context.planner.plan(lock)
        jobs = plan.with_needs(set(views))
        return Work(plan, jobs, supporting=frozenset(job.id for job in jobs))

    def _preview(self, work: Work) -> dict[JobId, Result]:
        return Reuse(self._context.store, work).preview().results

    def _name(self, job: Job) -> str:
        checks = [check.definition for check in job.checks if check.spec.required]
        return fingerprint(["hold", self._lock.time.isoformat(), job.build and job.build.key, checks])

    def _recall(self, job: Job) -> bool:
        name = self._name(job)
        if name not in self._known and (stored := self._stored.read(kinds.TRIAL, name)):
            self._known[name] = stored
        return name in self._known

    def _run(self, work: Work, symptoms: Mapping[JobId, Symptom]) -> list[str]:
        """Runs the trials and notes their verdicts. It returns the faults that left some without one."""
        preview = self._preview(work)
        jobs = [self._for_trial(job, symptoms.get(job.id), preview[job.id]) for job in work.jobs]
        record = self._context.try_out(replace(work, jobs=jobs), self._options, self._context.store)
        self._context.leave_to_prune(record.images)
        self.built |= {result.digest: result for result in record.images if result.digest and result.spans}
        faults = []
        for job in (job for job in work.jobs if job.id in symptoms):
            failed = next((result for result in record.by_cell()[job.cell.name] if not result.good), None)
            symptom = fault_of_the_code(failed) if failed else None
            if failed and not symptom and not self._context.store.records.is_withdrawn(failed.digest):
                faults.append(f"{failed.image} {failed.status}: {failed.reason}")
                continue
            trial = self._known[self._name(job)] = Trial(passed=not failed, symptom=symptom)
            self._stored.write(kinds.TRIAL, self._name(job), trial)
        return faults

    def _for_trial(self, job: Job, symptom: Symptom | None, preview: Result) -> Job:
        """The job with its required checks only. An old image faces the failing one anew: the world may have moved."""
        checks = [check for check in job.checks if check.spec.required]
        if symptom and preview.digest and preview.digest not in self.built:
            checks = [
                replace(check, definition=fingerprint([check.definition, self._lock.date], 16))
                if check.name == symptom.check and not check.is_benchmark
                else check
                for check in checks
            ]
        return replace(job, tags=(), moving_tags=(), checks=tuple(checks))
