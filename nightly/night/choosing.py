"""Turns the user's selection into the jobs of a run."""

from collections.abc import Collection, Sequence

from nightly.config import load
from nightly.night.request import Selection
from nightly.night.workspace import Workspace
from nightly.plan.model import Job, Plan
from nightly.plan.select import changed_cells, choose_cells
from nightly.records.record import JobId
from nightly.support.errors import UsageError, unknown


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


def shared_keys(plan: Plan) -> set[str]:
    """The keys of the builds that several cells have."""
    return {job.build.key for job in plan.jobs.values() if job.build and len(plan.sharers(job.id)) > 1}


def chosen_jobs(plan: Plan, cells: Collection[str], selection: Selection, only: Collection[JobId] | None) -> set[JobId]:
    """The jobs that the selection asks for, not counting those that they need. `only` narrows the choice further."""
    chosen = {job.id for job in jobs_of(plan, cells, selection.images)}
    if only is not None:
        chosen.intersection_update(only)
    if selection.shared == "only":
        return {job.id for job in plan.with_needs(chosen) if len(plan.sharers(job.id)) > 1}
    return chosen
