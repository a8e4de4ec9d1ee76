"""Questions that span several nights."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from nightly.store.record import JobId, LastGood, Record, Result, now
from nightly.store.records import Records

_LOOK_BACK = 30  # nights


class Latest(NamedTuple):
    """A job's newest result, and the night that it belongs to."""

    night: Record
    result: Result


def latest_results(nights: Iterable[Record]) -> dict[JobId, Latest]:
    """Each job's newest result. A night with one cell rebuilt by hand hides nothing of the others."""
    # A night that is dated in the future counts from when it ran.
    ordered = sorted(nights, key=lambda night: (min(night.lock.time, night.updated), night.lock.time))
    return {result.job_id: Latest(night, result) for night in ordered for result in night.images}


def read_latest_results(records: Records, job_ids: Collection[JobId]) -> dict[JobId, Latest]:
    """The newest results of these jobs, reading back only as far as it takes."""
    nights: list[Record] = []
    unseen = set(job_ids)
    for date in reversed(records.dates()[-_LOOK_BACK:]):
        if unseen and (night := records.find_night(date)):
            nights.append(night)
            unseen -= {result.job_id for result in night.images if night.lock.time <= now()}
    return {job_id: latest for job_id, latest in latest_results(nights).items() if job_id in job_ids}


def passes(runs: Iterable[Record]) -> list[LastGood]:
    """Every result of these runs that passed, each as it would be noted as the last good one."""
    return [
        LastGood(date=run.lock.date, time=run.lock.time, result=result, spans=result.spans, written=result.finished)
        for run in runs
        for result in run.images
        if result.good and result.digest
    ]
