"""Tries one lock for one symptom, under the scope `bisect`: it tags nothing, and remembers its verdict."""

from dataclasses import dataclass, replace

from nightly.config.lock import Lock, Versioned
from nightly.plan.model import Job
from nightly.plan.planner import Planner
from nightly.run.context import Observer, Options, Run
from nightly.run.night import run_night
from nightly.run.search import Verdict
from nightly.run.survey import Survey
from nightly.store.record import CheckResult, Failure, Place, Result
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support import stop
from nightly.support.errors import NightlyError, UsageError
from nightly.support.text import fingerprint

SCOPE = "bisect"
NOT_THE_CODE = ("network", "disk", "login", "builder", "input")


def position(failure: Failure | None) -> str:
    """A step's place, such as `[build 2/5]`. Its text would not do: BuildKit fills in build arguments."""
    return failure.step.partition("]")[0] if failure else ""


@dataclass(frozen=True)
class Symptom:
    place: Place
    probe: str | None = None  # None for a failed build
    is_benchmark: bool = False
    status: str = "failed"
    seen: str = ""  # when; verdicts are kept for this failure, and are not trusted for a later one

    def __str__(self) -> str:
        kind = "benchmark" if self.is_benchmark else "check"
        return f"{f'{kind} {self.probe}' if self.probe else 'the build'} of {self.place[1]} {self.status}"

    def outcome(self, result: Result) -> CheckResult | None:
        outcomes = result.benchmarks if self.is_benchmark else result.checks
        return next((outcome for outcome in outcomes if outcome.name == self.probe), None)

    def is_absent_from(self, result: Result) -> bool:
        outcome = self.outcome(result)
        return result.good and (not outcome or outcome.status != self.status)


class Trial(Versioned):
    verdict: Verdict
    step: str = ""
    reference: str | None = None
    witnessed: bool = False  # it was built or run for this verdict, and not taken from an earlier night


class Trials:
    def __init__(self, planner: Planner, store: Store, state: State, observer: Observer, symptom: Symptom) -> None:
        self._planner, self._store, self._state, self._observer = planner, store.scoped(SCOPE), state, observer
        self._symptom = symptom
        self.baseline: str | None = None  # what a benchmark is compared with
        self.failing_step: str | None = None  # a build that fails elsewhere has another fault
        self.builds = 0
        self.witnessed_good = False

    def run_for(self, lock: Lock, afresh: bool = False) -> Run:
        """Just the image and its needs, and just the probe in question."""
        plan, symptom = self._planner.plan(lock), self._symptom
        if symptom.place not in plan.jobs:
            raise UsageError(f"the configuration no longer has {symptom.place[1]} in {symptom.place[0]}")

        def bare(job: Job) -> Job:
            probes = [
                replace(probe, spec=probe.spec.model_copy(update={"required": True, "allow_skip": False}))
                for probe in job.probes
                if (job.place, probe.name, probe.is_benchmark) == (symptom.place, symptom.probe, symptom.is_benchmark)
            ]
            if job.build and job.place == symptom.place and symptom.probe and not probes:
                raise UsageError(f"the configuration no longer has {symptom.probe} for {job.name}")
            if afresh:  # under another definition no pass is remembered
                probes = [replace(p, definition=fingerprint([p.definition, symptom.seen], 16)) for p in probes]
            return replace(job, tags=(), moving_tags=(), probes=tuple(probes))

        jobs = [bare(job) for job in plan.with_needs({symptom.place})]
        build = jobs[-1].build
        force = frozenset([build.key] if build and afresh and not symptom.probe else [])
        return Run(plan, jobs, self._store, self._state, self._observer, Options(force=force, against=self.baseline))

    def exists(self, lock: Lock) -> bool:
        return bool(Survey(self.run_for(lock)).preview()[self._symptom.place].digest)

    def is_kept(self, result: Result) -> bool:
        return bool(result.digest and self._store.images.digest(result.image, result.digest))

    def trial(self, lock: Lock, afresh: bool = False) -> Trial:
        run = self.run_for(lock, afresh)
        job = run.jobs[-1]
        if not job.build:
            return Trial(verdict="skip")
        definitions = [probe.definition for probe in job.probes]
        name = "trial-" + fingerprint([job.build.key, definitions, self.baseline, self._symptom.seen, afresh])
        if known := self._store.records.read(Trial, name):
            return known
        results = run_night(run, recorded=False).images
        stop.check()
        self.builds += any(result.spans for result in results)
        for result in results:
            if result.failure and result.failure.cause in NOT_THE_CODE:
                raise NightlyError(f"bisect stopped: {result.reason}\nRun it again to go on from here")
        trial = self._judge(results[-1])
        self._store.records.write(name, trial)
        return trial

    def _judge(self, result: Result) -> Trial:
        if not self._symptom.probe:
            verdict: Verdict = "good" if result.digest else "bad" if result.status == "failed" else "skip"
            return Trial(verdict=verdict, step=position(result.failure), witnessed=bool(result.spans))
        if not (outcome := self._symptom.outcome(result)):
            return Trial(verdict="skip")
        if outcome.status == "failed" and not outcome.span:
            raise NightlyError(f"bisect stopped: {outcome.name} {outcome.reason}")
        verdict = "bad" if outcome.status == self._symptom.status else "skip" if outcome.status == "failed" else "good"
        return Trial(verdict=verdict, reference=result.reference, witnessed=not outcome.remembered)

    def test(self, lock: Lock, label: str, afresh: bool = False) -> Verdict:
        trial = self.trial(lock, afresh)
        self.witnessed_good |= trial.verdict == "good" and trial.witnessed
        elsewhere = trial.verdict == "bad" and self.failing_step not in (None, trial.step)
        verdict = "skip" if elsewhere else trial.verdict
        self._observer.say(f"bisect: {label}: {'cannot be tested' if verdict == 'skip' else verdict}")
        return verdict
