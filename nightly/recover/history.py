"""Finds in the records when an image failed, and when it was last good."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nightly.config.lock import Lock
from nightly.records.notes import Symptom
from nightly.records.record import Failure, JobId, Record, Result
from nightly.records.records import Records
from nightly.support.errors import UsageError

NOT_THE_CODE = ("network", "disk", "login", "builder", "input")


def step_number(failure: Failure | None) -> str:
    """A failed step's place, such as `build 2/5`. Its text would not do: BuildKit fills in build arguments."""
    return failure.step.partition("]")[0].lstrip("[") if failure else ""


def without_error(reason: str) -> str:
    """The symptom in a hold's reason."""
    return reason.partition(": ")[0]


def symptoms(result: Result) -> Iterator[Symptom]:
    """Yields each failure in a result that code could cause, even one that did not reject the image."""
    job_id, seen = result.job_id, str(result.finished)
    if result.failure and result.failure.cause not in NOT_THE_CODE and result.key and not result.digest:
        yield Symptom(job_id=job_id, step=step_number(result.failure), error=result.reason, seen=seen)
    for is_benchmark, outcomes in ((False, result.checks), (True, result.benchmarks)):
        for outcome in sorted(outcomes, key=lambda outcome: not outcome.rejects):
            if outcome.status in ("failed", "regressed"):
                yield Symptom(
                    job_id=job_id,
                    check=outcome.name,
                    is_benchmark=is_benchmark,
                    status=outcome.status,
                    platform=outcome.platform,
                    error=outcome.reason,
                    seen=seen,
                )


def fault_of_the_code(result: Result) -> Symptom | None:
    """Why an image was not published, if that was a step of its build or a check that really ran.

    Only such a failure starts a recovery, since no older commit mends a machine.
    """
    if result.status == "failed":
        return next(symptoms(result), None) if result.failure and result.failure.cause == "step" else None
    if result.status != "rejected" or any(o.rejects and o.status == "failed" and not o.span for o in result.outcomes):
        return None
    return next((found for found in symptoms(result) if (outcome := found.outcome(result)) and outcome.rejects), None)


class Sighting(NamedTuple):
    """One run's result for an image, with that run's lock as the image's cell saw it."""

    lock: Lock
    result: Result


def lock_behind(result: Result, runs: Iterable[Record]) -> Lock | None:
    """The lock that a result was made from, as its cell saw it. A hold may have changed the night's lock since."""
    for run in sorted(runs, key=lambda run: run.updated, reverse=True):
        same, view = run.find(result.job_id), run.lock.for_cell(result.cell)
        if same and same.key == result.key and _was_built_from(same, view):
            return view
    return None


class LastGoods:
    """Finds where each job stood when it last passed before a night."""

    def __init__(self, records: Records, night: Lock) -> None:
        self._records, self._night = records, night
        self._runs = functools.cache(records.runs)

    def find(self, job_id: JobId) -> Sighting | None:
        """The job's last good result and its lock. None if it has none, or only a later one, or a withdrawn one."""
        good = self._records.last_good(job_id)
        if not good or good.time >= self._night.time or self._records.is_withdrawn(good.result.digest):
            return None
        if lock := lock_behind(good.result, self._runs(good.date)):
            return Sighting(lock, good.result)
        # A kill can lose the run's record, and then only the image's own sources are known.
        known = {"sources": good.result.inputs.sources, "held": good.result.held}
        return Sighting(Lock.at(good.time).model_copy(update=known), good.result)


def _was_built_from(result: Result, view: Lock) -> bool:
    """False for a result that a run repeats from before a hold, such as that of an image which passed ahead of it."""
    if any(result.image in hold.ahead for hold in view.held.values()):
        return False
    return all(view.sources.get(name, source).commit == source.commit for name, source in result.inputs.sources.items())


def _sightings(records: Records, cell: str) -> Iterator[list[Sighting]]:
    """Yields the cell's finished results, run by run, newest first."""
    for date in reversed(records.dates()):
        for run in sorted(records.runs(date), key=lambda run: run.updated, reverse=True):
            view = run.lock.for_cell(cell)
            results = [result for result in run.images if result.cell == cell and result.finished]
            yield [Sighting(view, result) for result in results if _was_built_from(result, view)]


def history(
    records: Records, cell: str, image: str | None, check: str | None, bad_date: str | None, good_date: str | None
) -> tuple[Symptom, list[Sighting]]:
    """The newest failure, and what the records know of that image from its last good night up to then."""
    for date in filter(None, (bad_date, good_date)):
        records.lock(date)
    runs = _sightings(records, cell)
    failures = (
        (symptom, seen)
        for run in runs
        for seen in sorted(run, key=lambda seen: seen.result.good)
        for symptom in symptoms(seen.result)
        if bad_date in (None, seen.lock.date) and image in (None, seen.result.image) and check in (None, symptom.check)
    )
    symptom, bad = next(failures, (None, None))
    if not (symptom and bad):
        raise UsageError(f"nothing to bisect: the records show no such failure in {cell} that code could cause")
    found = [bad]
    for seen in (seen for run in runs for seen in run if seen.result.job_id == symptom.job_id):
        found.insert(0, seen)
        if seen.lock.date == good_date or (not good_date and _is_good_end(records, symptom, seen.result)):
            return symptom, found
    raise UsageError(f"{symptom.job_id.image} in {cell} has no good night before {bad.lock.date} to start from")


def _is_good_end(records: Records, symptom: Symptom, result: Result) -> bool:
    if not result.digest or records.is_withdrawn(result.digest):
        return False
    outcome = symptom.outcome(result)
    return not symptom.check or (result.good and (not outcome or outcome.status in ("passed", "skipped", "unchecked")))
