"""Which nights and jobs the views count. A night may hold only the one cell that somebody rebuilt by hand."""

from collections.abc import Collection, Sequence

from nightly.night.workspace import Workspace
from nightly.plan.select import project_jobs
from nightly.records.record import JobId, Record
from nightly.records.records import Latest, Records, latest_results
from nightly.support.errors import NightlyError

RECENT_NIGHTS = 7


def configured_jobs(space: Workspace) -> list[JobId] | None:
    """The configuration's jobs, or None where records are read with nothing but a registry's address."""
    return project_jobs(space.project) if space.has_project else None


def newest_results(nights: Sequence[Record], jobs: Collection[JobId] | None) -> dict[JobId, Latest]:
    """The newest result of each job that still counts, among these nights, which come oldest first.

    Those are the newest night's jobs and the configuration's. Without a configuration, the recent nights' stand in.
    """
    counting = {result.job_id for night in nights[-1 if jobs else -RECENT_NIGHTS :] for result in night.images}
    counting.update(jobs or ())
    return {job_id: latest for job_id, latest in latest_results(nights).items() if job_id in counting}


def none_readable(records: Records) -> NightlyError:
    """The error for records of which not one night can be read."""
    return NightlyError(f"none of the records of {', '.join(records.dates()[-3:])} can be read; see the warnings above")
