"""Finds in the records how an image failed, and when it was last good."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nightly.config.lock import Lock
from nightly.records.kinds import Symptom
from nightly.records.record import CheckResult, Failure, Record, Result
from nightly.records.records import Records
from nightly.support.errors import UsageError

NOT_THE_CODE = ("network", "disk", "login", "builder", "input")
LACKS = ("memory", "timeout")  # a trial that ends so blames its commit only if that is the failure in question


class PastResult(NamedTuple):
    """One run's result for an image, with that run's lock as the image's cell saw it."""

    lock: Lock
    result: Result


class Question(NamedTuple):
    """Which failure to bisect. What is left out is taken from the cell's newest failure."""

    cell: str
    image: str | None = None
    check: str | None = None
    bad_night: str | None = None
    good_night: str | None = None


def step_number(failure: Failure | None) -> str:
    """A failed step's place, such as `build 2/5`. Its text would not do: BuildKit fills in build arguments."""
    return failure.step.partition("]")[0].lstrip("[") if failure else ""


def symptoms(result: Result) -> Iterator[Symptom]:
    """Yields each failure in a result that code could cause, even one that did not reject the image."""
    job_id, seen = result.job_id, str(result.finished)
    if result.failure and result.failure.cause not in NOT_THE_CODE and result.key and not result.digest:
        cause = result.failure.cause if result.failure.cause in LACKS else None
        yield Symptom(job_id=job_id, step=step_number(result.failure), cause=cause, error=result.reason, seen=seen)
    for is_benchmark, outcomes in ((False, result.checks), (True, result.benchmarks)):
        for outcome in sorted(outcomes, key=lambda outcome: not outcome.rejects):
            if outcome.status in ("failed", "regressed"):
                yield Symptom(
                    job_id=job_id,
                    check=outcome.name,
                    is_benchmark=is_benchmark,
                    status=outcome.status,
                    platform=outcome.platform,
                    cause=outcome.cause,
                    error=_error_of(outcome),
                    seen=seen,
                )


def _error_of(outcome: CheckResult) -> str:
    """An exit code says little, so the last line of the output goes with it."""
    lines = [line for line in outcome.excerpt.splitlines() if line.strip() and not line.startswith("nightly: ")]
    return ", ".join([outcome.reason, *lines[-1:]])


def fault_of_the_code(result: Result) -> Symptom | None:
    """Why an image was not published, if that was a step of its build or a check that really ran.

    Only such a failure starts a recovery, since no older commit mends a machine.
    """
    if result.status == "failed" and result.failure and result.failure.cause == "step":
        return next(symptoms(result), None)
    could_not_run = any(check.rejects and check.status == "failed" and not check.span for check in result.outcomes)
    if result.status == "rejected" and not could_not_run:
        for symptom in symptoms(result):
            outcome = symptom.outcome(result)
            if outcome and outcome.rejects:
                return symptom
    return None


def lock_behind(result: Result, runs: Iterable[Record]) -> Lock | None:
    """The lock that a result was made from, as its cell saw it. A hold may have changed the night's lock since."""
    for run in sorted(runs, key=lambda run: run.updated, reverse=True):
        same, view = run.find(result.job_id), run.lock.for_cell(result.cell)
        if same and same.key == result.key and _was_built_from(same, view):
            return view
    return None


def _was_built_from(result: Result, view: Lock) -> bool:
    """False for a result that a run repeats from before a hold, such as that of an image which passed ahead of it."""
    if any(result.image in hold.ahead for hold in view.held.values()):
        return False
    return all(view.sources.get(name, source).commit == source.commit for name, source in result.inputs.sources.items())


def history(records: Records, question: Question) -> tuple[Symptom, list[PastResult]]:
    """The newest failure, and what the records know of that image from its last good night up to then."""
    for date in filter(None, (question.bad_night, question.good_night)):
        records.lock(date)  # which refuses an unknown night
    older = _results_newest_first(records, question.cell)
    symptom, bad = _first_failure(older, question)
    nights = [bad]
    for past in older:  # it goes on behind the failure
        if past.result.job_id == symptom.job_id:
            # A pass that was rolled back still ends an earlier failure.
            mended = symptom.is_absent_from(nights[0].result) and not nights[0].result.held
            failed_before = past.result.held or str(symptom) in map(str, symptoms(past.result))
            if mended and failed_before and not question.good_night:
                return symptom, nights
            nights.insert(0, past)
            if past.lock.date == question.good_night or (not question.good_night and _is_good(records, symptom, past)):
                return symptom, nights
    raise UsageError(
        f"{symptom.job_id.image} in {question.cell} has no good night before {bad.lock.date} to start from"
    )


def _results_newest_first(records: Records, cell: str) -> Iterator[PastResult]:
    """Yields the cell's finished results, run by run. Of one run, those that were not published come first."""
    for date in reversed(records.dates()):
        for run in sorted(records.runs(date), key=lambda run: run.updated, reverse=True):
            view = run.lock.for_cell(cell)
            for result in sorted(run.images, key=lambda result: result.good):
                if result.cell == cell and result.finished and _was_built_from(result, view):
                    yield PastResult(view, result)


def _first_failure(results: Iterable[PastResult], question: Question) -> tuple[Symptom, PastResult]:
    for past in results:
        if question.bad_night in (None, past.lock.date) and question.image in (None, past.result.image):
            for symptom in symptoms(past.result):
                if question.check in (None, symptom.check):
                    return symptom, past
    raise UsageError(f"nothing to bisect: the records show no such failure in {question.cell} that code could cause")


def _is_good(records: Records, symptom: Symptom, past: PastResult) -> bool:
    if not past.result.digest or records.is_withdrawn(past.result.digest):
        return False
    if not symptom.check:
        return True
    outcome = symptom.outcome(past.result)
    return past.result.good and (not outcome or outcome.status in ("passed", "skipped", "unchecked"))
