"""Turns the user's selection into the jobs of a run."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nightly.config import load
from nightly.night.request import Request, Selection
from nightly.night.workspace import Workspace
from nightly.plan.model import Job, Plan
from nightly.plan.select import changed_cells, choose_cells
from nightly.records.record import JobId, Result
from nightly.support.errors import UsageError, unknown


@dataclass(frozen=True)
class Work:
    """The part of a plan that one run does."""

    plan: Plan
    jobs: list[Job]  # each after those that it needs
    forced: frozenset[str] = frozenset()  # keys to build although they exist
    left_to_others: frozenset[str] = frozenset()  # keys that this run must not build
    amends: bool = False  # the lock replaces that of a recorded night, for these jobs' cells only
    supporting: frozenset[JobId] = frozenset()  # jobs that only serve others, and are neither tagged nor stored
    shard: tuple[int, int] | None = None  # all that is built of the jobs in `only_sharded`
    only_sharded: frozenset[JobId] = frozenset()
    defers_adoption: bool = False  # a forced build that passes does not yet replace the old one
    refreshed: Mapping[JobId, Result] = field(default_factory=dict)  # what a refresh has just built for these jobs
    warnings: Sequence[str] = ()  # from before the run, for its record


def cell_names(space: Workspace, selection: Selection) -> set[str]:
    """The cells that --cell, --where and --changed-since leave."""
    names = {cell.name for cell in choose_cells(space.project.cells, selection.cells or (), selection.where or ())}
    if selection.changed_since is not None:
        files = load.find(space.configs or ())
        names &= changed_cells(space.planner.offline(), files, selection.changed_since, space.state.folder)
    return names


def jobs_of(plan: Plan, cells: Collection[str], images: Sequence[str] | None) -> list[Job]:
    """The jobs of these cells and images, not counting the images that they need."""
    known = plan.project.config.images
    for name in images or ():
        if name not in known:
            raise UsageError("--image: " + unknown("image", name, known))
    jobs = [job for job in plan.jobs.values() if job.cell.name in cells and job.name in (images or known)]
    if cells and not jobs:
        raise UsageError("the chosen cells make no such image; see `images` and their `variants`")
    return jobs


def work_for(
    plan: Plan, cells: Collection[str], request: Request, only: Collection[JobId] | None, *, amends: bool = False
) -> Work:
    """The chosen jobs and those that they need. `only` narrows the choice further."""
    chosen = [job for job in jobs_of(plan, cells, request.selection.images) if only is None or job.id in only]
    if request.selection.shard:
        return _shard_work(plan, chosen, request.selection.shard)
    uses = Counter(job.build.key for job in plan.jobs.values() if job.build)
    shared = frozenset(key for key, count in uses.items() if count > 1)
    if request.selection.shared == "only":
        needed = plan.with_needs({job.id for job in chosen})
        chosen = [job for job in needed if job.build and job.build.key in shared]
    left_to_others = shared if request.selection.shared == "never" else frozenset()
    forced = frozenset(job.build.key for job in chosen if job.build and request.options.force) - left_to_others
    jobs = plan.with_needs({job.id for job in chosen})
    supporting = frozenset(job.id for job in jobs if job.is_ahead)
    return Work(plan, jobs, forced=forced, left_to_others=left_to_others, amends=amends, supporting=supporting)


def _shard_work(plan: Plan, chosen: Sequence[Job], shard: tuple[int, int]) -> Work:
    """One shard of each of these jobs that has shards, after the whole of all that they need. Nothing gets a tag."""
    sharded = {job.id for job in chosen if plan.project.config.images[job.name].shards}
    needed = plan.with_needs(sharded)
    only_sharded = frozenset(sharded).difference(*(job.needs for job in needed))
    jobs = [
        replace(job, tags=(), moving_tags=(), checks=() if job.id in only_sharded else job.checks) for job in needed
    ]
    return Work(plan, jobs, supporting=frozenset(job.id for job in jobs), shard=shard, only_sharded=only_sharded)
