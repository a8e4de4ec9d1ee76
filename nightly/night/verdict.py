"""Joins what several jobs reported of one night. Silence is a failure."""

from collections.abc import Sequence

from nightly.plan.model import Job, Plan
from nightly.store.record import Failure, Record, Result, lane_times, merge, now
from nightly.store.records import Records
from nightly.support.failures import only_warning


def judge(plan: Plan, jobs: Sequence[Job], records: Records) -> Record:
    """The record of these jobs, from what their runs stored. One that stored nothing has failed."""
    lock = plan.lock
    # Another run in the same hour has another lock, and its results do not count.
    night = merge(lock, (run for run in records.runs(lock.date) if run.lock.time == lock.time))
    reported = {result.job_id: result for result in night.images if result.finished}
    silent = [_never_reported(job) for job in jobs if job.id not in reported]
    if silent:  # so that `status` shows them and `--failed` takes them up
        if lock.date not in records.dates():
            records.save_lock(lock)
        records.add_run(Record(lock=lock, images=silent))
    results = reported | {result.job_id: result for result in silent}
    images = [results[job.id] for job in jobs]
    with only_warning(records.warn, "bundle the night's records"):
        records.bundle(lock.date)
    return Record(lock=night.lock, images=images, lanes=lane_times(images), warnings=night.warnings)


def _never_reported(job: Job) -> Result:
    # A job that lacks a source for all its images stops before it writes a record.
    reason = job.error or "never reported: its job was cancelled, died or did not start"
    failure = Failure(cause="input" if job.error else "builder")
    return job.blank_result().updated(status="failed", reason=reason, failure=failure, finished=now())
