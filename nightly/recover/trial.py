"""Tries one lock for one symptom, under the scope `bisect`: it tags nothing, and remembers its verdict."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from nightly.config.lock import Lock, Versioned
from nightly.night.choosing import Work
from nightly.night.request import Options
from nightly.night.reuse import Reuse
from nightly.plan.model import Job
from nightly.recover.context import Context
from nightly.recover.search import Verdict
from nightly.recover.symptom import NOT_THE_CODE, Symptom, step_number
from nightly.store.record import Result
from nightly.store.records import BISECT_SCOPE
from nightly.support.errors import NightlyError, UsageError
from nightly.support.text import fingerprint


class Trial(Versioned):
    """The stored verdict of one lock."""

    verdict: Verdict
    step: str = ""
    reference: str | None = None
    digest: str | None = None
    witnessed: bool = False  # it was built for this verdict, and not taken from an earlier night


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
        self._store.records.write(self._name(self.work_for(lock).jobs[-1], AS_STORED), trial)

    def trial(self, lock: Lock, afresh: Afresh = AS_STORED) -> Trial:
        """The verdict of a lock: remembered, or by building and checking it."""
        work = self.work_for(lock, afresh)
        if not work.jobs[-1].build:
            return Trial(verdict="skip")
        name = self._name(work.jobs[-1], afresh)
        if known := self._store.records.read(Trial, name):
            return known
        self._spend(sum(result.status == "build" for result in self._preview(work)))
        results = self._context.try_out(work, Options(against=self.baseline), self._store).images
        self.builds += any(result.spans for result in results)
        for result in results:
            if result.failure and result.failure.cause in NOT_THE_CODE:
                raise NightlyError(f"bisect stopped: {result.reason}\nRun it again to go on from here")
        trial = self._judge(results[-1])
        self._store.records.write(name, trial)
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
        return "trial-" + fingerprint([key, definitions, self.baseline, self.symptom.seen, afresh])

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
