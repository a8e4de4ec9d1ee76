"""Tries whether an image passes with some inputs held.

These trials give no tags, but they build and check in the real nights' scope. So they start from the warm caches,
and the run that publishes the hold finds the image built and its checks passed.
"""

from collections.abc import Mapping
from dataclasses import replace

from nightly.config.lock import Lock, Versioned
from nightly.night.choosing import Work
from nightly.night.request import Options
from nightly.night.reuse import Reuse
from nightly.plan.model import Job
from nightly.recover.budget import Budget, OutOfBuilds
from nightly.recover.context import Context
from nightly.recover.symptom import Symptom, fault_of_the_code
from nightly.store.record import JobId, Result
from nightly.store.records import BISECT_SCOPE
from nightly.support.errors import NightlyError
from nightly.support.text import fingerprint


class HoldTrial(Versioned):
    """The stored verdict of one image with one choice of holds."""

    passed: bool
    symptom: Symptom | None = None


class HoldTrials:
    """The trials of one night."""

    def __init__(self, context: Context, lock: Lock, options: Options, budget: Budget) -> None:
        self._context, self._lock, self._options, self._budget = context, lock, options, budget
        self._stored = context.store.records.scoped(BISECT_SCOPE)
        self._known: dict[str, HoldTrial] = {}
        self.built: dict[str, Result] = {}  # by digest

    def learn(self, job: Job, symptom: Symptom) -> None:
        """Notes a failure that the night itself has seen."""
        self._known[self._name(job)] = HoldTrial(passed=False, symptom=symptom)

    def verdict(self, symptom: Symptom, view: Lock) -> HoldTrial:
        """Whether the image that has this symptom passes with this lock. A fault of the machine is raised."""
        work = self._work({symptom.job_id: view})
        job = work.jobs[-1]
        if not job.build:
            return HoldTrial(passed=False)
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
        return "trial-" + fingerprint(["hold", self._lock.time.isoformat(), job.build and job.build.key, checks])

    def _recall(self, job: Job) -> bool:
        name = self._name(job)
        if name not in self._known and (stored := self._stored.read(HoldTrial, name)):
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
            trial = self._known[self._name(job)] = HoldTrial(passed=not failed, symptom=symptom)
            self._stored.write(self._name(job), trial)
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
