"""Joins what several jobs reported of one night. Silence is a failure."""

import uuid
from collections.abc import Sequence

from nightly.plan.model import Job, Plan
from nightly.run.survey import blank_result
from nightly.store.record import Failure, Record, lane_times, merge, now
from nightly.store.records import Records


def judge(plan: Plan, jobs: Sequence[Job], records: Records) -> Record:
    lock = plan.lock
    # Another run in the same hour has another lock, and its results do not count.
    night = merge(lock, (run for run in records.runs(lock.date) if run.lock.time == lock.time))
    reported = {result.place: result for result in night.images if result.finished}
    silent = [blank_result(job) for job in jobs if job.place not in reported]
    for result in silent:
        # A job that lacks a source for all its images stops before it writes a record.
        error = plan.jobs[result.place].error
        result.status, result.reason = "failed", error or "never reported: its job was cancelled, died or did not start"
        result.failure, result.finished = Failure(cause="input" if error else "builder"), now()
    if silent:  # so that `status` shows them and `--failed` takes them up
        records.write(f"run-{lock.date}-{uuid.uuid4().hex[:8]}-0", Record(lock=lock, images=silent))
        if lock.date not in records.dates():
            records.save_lock(lock)
    results = reported | {result.place: result for result in silent}
    images = [results[job.place] for job in jobs]
    return Record(lock=lock, images=images, lanes=lane_times(images), warnings=night.warnings)
