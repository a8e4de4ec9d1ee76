"""Finds what a run starts from: nothing, a lock file, a recorded night, or the nights that were left unfinished."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from nightly.config.lock import Lock
from nightly.night import choosing, locking
from nightly.night.request import LockChoice, Request
from nightly.night.workspace import Workspace
from nightly.store.history import read_latest_results
from nightly.store.record import JobId, Record
from nightly.support.errors import UsageError


@dataclass(frozen=True)
class Start:
    """One night to run."""

    choice: LockChoice
    lock: Lock | None = None  # None for a new night
    only: Collection[JobId] | None = None  # None for all that the selection leaves
    amends: bool = False


def starting_points(space: Workspace, request: Request, cells: set[str]) -> list[Start]:
    """The nights to run, oldest first."""
    choice, failed = request.lock, request.selection.failed
    given = Lock.read(choice.file) if choice.file else None
    if not (choice.night or failed):
        return [Start(choice, given)]
    if date := given.date if given else choice.night:
        night = space.recorded_night(date)
        starts = [Start(choice, given or night.lock, _unfinished(night) if failed else None)]
    else:
        starts = _unfinished_nights(space, request, cells)
    if choice.refs and not given:
        if len(starts) > 1:
            dates = ", ".join(start.lock.date for start in starts if start.lock)
            raise UsageError(f"the failures belong to the nights {dates}, and --ref repairs one; name it with --night")
        return [_repaired(space, starts[0], cells)]
    return starts


def _unfinished(night: Record) -> set[JobId]:
    return {result.job_id for result in night.images if not result.good}


def _unfinished_nights(space: Workspace, request: Request, cells: set[str]) -> list[Start]:
    """Each job's newest result counts, and one that did not pass is finished with the lock of its own night."""
    chosen = {job.id for job in choosing.jobs_of(space.planner.offline(), cells, request.selection.images)}
    locks: dict[str, Lock] = {}
    jobs: dict[str, set[JobId]] = {}
    for job_id, (night, result) in read_latest_results(space.records_of(None), chosen).items():
        if not result.good:
            locks[night.lock.date] = night.lock
            jobs.setdefault(night.lock.date, set()).add(job_id)
    starts = [Start(request.lock, locks[date], jobs[date]) for date in sorted(locks)]
    return starts or [Start(request.lock, space.recorded_night(None).lock, ())]


def _repaired(space: Workspace, start: Start, cells: set[str]) -> Start:
    """The night with the sources that --ref names changed in the chosen cells."""
    if start.only is not None:
        cells = cells & {job_id.cell for job_id in start.only}
    lock = locking.with_refs(space, start.lock, start.choice.refs or (), cells) if start.lock else None
    return Start(replace(start.choice, refs=None), lock, start.only, amends=True)
