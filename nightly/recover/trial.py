"""Tries one lock for one symptom, under the scope `bisect`: it tags nothing, and remembers its verdict."""

from dataclasses import dataclass, replace

from nightly.config.lock import Lock, Versioned
from nightly.night.choosing import Work
from nightly.night.observer import Observer
from nightly.night.request import Options
from nightly.night.reuse import Reuse
from nightly.night.stages import run_jobs
from nightly.plan.model import Job
from nightly.plan.planner import Planner
from nightly.recover.search import Verdict
from nightly.store.record import CheckResult, Failure, JobId, Result
from nightly.store.records import BISECT_SCOPE
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support import stop
from nightly.support.errors import NightlyError, UsageError
from nightly.support.text import fingerprint

NOT_THE_CODE = ("network", "disk", "login", "builder", "input")


def position(failure: Failure | None) -> str:
    """A step's place, such as `[build 2/5]`. Its text would not do: BuildKit fills in build arguments."""
    return failure.step.partition("]")[0] if failure else ""


@dataclass(frozen=True)
class Symptom:
    """The failure that is being hunted: a build, or one check or benchmark of an image."""

    job_id: JobId
    check: str | None = None  # None for a failed build
    is_benchmark: bool = False
    status: str = "failed"
    seen: str = ""  # when; verdicts are kept for this failure, and are not trusted for a later one

    def __str__(self) -> str:
        kind = "benchmark" if self.is_benchmark else "check"
        return f"{f'{kind} {self.check}' if self.check else 'the build'} of {self.job_id.image} {self.status}"

    def outcome(self, result: Result) -> CheckResult | None:
        """The result's verdict for the check in question."""
        outcomes = result.benchmarks if self.is_benchmark else result.checks
        return next((outcome for outcome in outcomes if outcome.name == self.check), None)

    def is_absent_from(self, result: Result) -> bool:
        """Whether the result passed and does not show this failure."""
        outcome = self.outcome(result)
        return result.good and (not outcome or outcome.status != self.status)


class Trial(Versioned):
    """The stored verdict of one lock."""

    verdict: Verdict
    step: str = ""
    reference: str | None = None
    witnessed: bool = False  # it was built or run for this verdict, and not taken from an earlier night


class Trials:
    """Tests locks for one symptom."""

    def __init__(self, planner: Planner, store: Store, state: State, observer: Observer, symptom: Symptom) -> None:
        self._planner, self._store, self._state, self._observer = planner, store.scoped(BISECT_SCOPE), state, observer
        self._symptom = symptom
        self.baseline: str | None = None  # what a benchmark is compared with
        self.failing_step: str | None = None  # a build that fails elsewhere has another fault
        self.builds = 0
        self.witnessed_good = False

    def work_for(self, lock: Lock, afresh: bool = False) -> Work:
        """The image, what it needs, and only the check in question."""
        plan, symptom = self._planner.plan(lock), self._symptom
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
            if afresh:  # under another definition no pass is remembered
                checks = [replace(p, definition=fingerprint([p.definition, symptom.seen], 16)) for p in checks]
            return replace(job, tags=(), moving_tags=(), checks=tuple(checks))

        jobs = [bare(job) for job in plan.with_needs({symptom.job_id})]
        build = jobs[-1].build
        force = frozenset([build.key] if build and afresh and not symptom.check else [])
        return Work(plan, jobs, force)

    def exists(self, lock: Lock) -> bool:
        """Whether the lock's image is built already."""
        return bool(Reuse(self._store, self.work_for(lock)).preview().results[self._symptom.job_id].digest)

    def is_kept(self, result: Result) -> bool:
        """Whether the result's image still exists."""
        return bool(result.digest and self._store.images.digest(result.image, result.digest))

    def trial(self, lock: Lock, afresh: bool = False) -> Trial:
        """The verdict of a lock: remembered, or by building and checking it."""
        work = self.work_for(lock, afresh)
        job = work.jobs[-1]
        if not job.build:
            return Trial(verdict="skip")
        definitions = [check.definition for check in job.checks]
        name = "trial-" + fingerprint([job.build.key, definitions, self.baseline, self._symptom.seen, afresh])
        if known := self._store.records.read(Trial, name):
            return known
        options = Options(against=self.baseline)
        results = run_jobs(self._store, self._state, work, options, self._observer, recorded=False).images
        stop.check()
        self.builds += any(result.spans for result in results)
        for result in results:
            if result.failure and result.failure.cause in NOT_THE_CODE:
                raise NightlyError(f"bisect stopped: {result.reason}\nRun it again to go on from here")
        trial = self._judge(results[-1])
        self._store.records.write(name, trial)
        return trial

    def _judge(self, result: Result) -> Trial:
        if not self._symptom.check:
            verdict: Verdict = "good" if result.digest else "bad" if result.status == "failed" else "skip"
            return Trial(verdict=verdict, step=position(result.failure), witnessed=bool(result.spans))
        if not (outcome := self._symptom.outcome(result)):
            return Trial(verdict="skip")
        if outcome.status == "failed" and not outcome.span:
            raise NightlyError(f"bisect stopped: {outcome.name} {outcome.reason}")
        verdict = "bad" if outcome.status == self._symptom.status else "skip" if outcome.status == "failed" else "good"
        return Trial(verdict=verdict, reference=result.reference, witnessed=not outcome.remembered)

    def test(self, lock: Lock, label: str, afresh: bool = False) -> Verdict:
        """Tries a lock and says so. A build that fails at another step cannot be tested."""
        trial = self.trial(lock, afresh)
        self.witnessed_good |= trial.verdict == "good" and trial.witnessed
        elsewhere = trial.verdict == "bad" and self.failing_step not in (None, trial.step)
        verdict = "skip" if elsewhere else trial.verdict
        self._observer.say(f"bisect: {label}: {'cannot be tested' if verdict == 'skip' else verdict}")
        return verdict
