"""Finds in the records when an image failed, and when it was last good."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nightly.config.lock import Lock
from nightly.recover.symptom import Symptom, symptoms
from nightly.store.record import JobId, Record, Result
from nightly.store.records import Records
from nightly.support.errors import UsageError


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
