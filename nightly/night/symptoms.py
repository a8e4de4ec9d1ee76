"""Finds in the records how an image failed, and when it was last good."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nightly.config.lock import Lock
from nightly.records.history import History
from nightly.records.inputs import built_from
from nightly.records.kinds import Symptom
from nightly.records.record import CheckResult, Failure, Result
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
                    tests=outcome.new_failures,
                    seen=seen,
                )


def _error_of(outcome: CheckResult) -> str:
    """An exit code says little, so the last line of the output goes with it."""
    if outcome.new_failures:  # the reason names them
        return outcome.reason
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


def nights_of_failure(records: Records, history: History, question: Question) -> tuple[Symptom, list[PastResult]]:
    """The newest failure, and what the records know of that image from its last good night up to then."""
    for date in filter(None, (question.bad_night, question.good_night)):
        records.lock(date)  # which refuses an unknown night
    older = _results_newest_first(records, question.cell)
    symptom, bad = _first_failure(older, question)
    nights = [bad]
    for past in older:  # it goes on behind the failure
        if past.result.job_id != symptom.job_id:
            continue
        if not question.good_night and _ends_earlier_failure(symptom, nights[0].result, past.result):
            return symptom, nights
        nights.insert(0, past)
        if past.lock.date == question.good_night or (not question.good_night and _is_good(history, symptom, past)):
            return symptom, nights
    raise UsageError(
        f"{symptom.job_id.image} in {question.cell} has no good night before {bad.lock.date} to start from"
    )


def _ends_earlier_failure(symptom: Symptom, result: Result, before: Result) -> bool:
    """A pass that was rolled back is no good night, but what failed before it is another story."""
    is_mended = symptom.is_absent_from(result) and not result.held
    return is_mended and bool(before.held or str(symptom) in map(str, symptoms(before)))


def _results_newest_first(records: Records, cell: str) -> Iterator[PastResult]:
    """Yields the cell's finished results, those that a hold replaced too, but no trial's."""
    for night in records.runs_back():
        for run in sorted(night.runs.values(), key=lambda run: run.updated, reverse=True):
            own = [result for result in run.results if result.cell == cell and result.finished and not result.purpose]
            for result in sorted(own, key=lambda result: (not result.held, result.good)):
                yield PastResult(built_from(result, run.lock), result)


def _first_failure(results: Iterable[PastResult], question: Question) -> tuple[Symptom, PastResult]:
    for past in results:
        if question.bad_night in (None, past.lock.date) and question.image in (None, past.result.image):
            for symptom in symptoms(past.result):
                if question.check in (None, symptom.check):
                    return symptom, past
    raise UsageError(f"nothing to bisect: the records show no such failure in {question.cell} that code could cause")


def _is_good(history: History, symptom: Symptom, past: PastResult) -> bool:
    if not past.result.digest or history.is_withdrawn(past.result):
        return False
    outcome = symptom.outcome(past.result)
    return not symptom.check or (past.result.good and not (outcome and outcome.status in ("failed", "regressed")))
