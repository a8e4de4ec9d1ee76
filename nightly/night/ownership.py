"""Tells a project's records from those of another project that shares its registry namespace and its `name`."""

from collections.abc import Collection

from nightly.config.project import Project
from nightly.plan.model import Plan
from nightly.store.record import LastGood, Record
from nightly.store.records import Records, job_note
from nightly.support.failures import Warn
from nightly.support.secrets import without_credentials

_RECENT = 7  # nights; an image that was renamed longer ago is not warned of


def foreign_runs(project: Project, runs: Collection[Record]) -> list[Record]:
    """The runs that have no image in common with the project, or else neither a cell nor an upstream."""
    config = project.config
    cells = {cell.name for cell in project.cells}
    upstreams = {source.pypi or without_credentials(source.git or "") for source in config.sources.values()}

    def is_own(run: Record, images: Collection[str]) -> bool:
        theirs = {source.pypi or source.git for source in run.lock.sources.values()}
        related = not (theirs and upstreams) or theirs & upstreams or any(r.cell in cells for r in run.images)
        # A run that only added warnings to its night has no images.
        return bool(related) and (not run.images or any(result.image in images for result in run.images))

    # An image that has left the configuration is known by the runs that it shared with one that has not.
    images = {*config.images, *(result.image for run in runs if is_own(run, config.images) for result in run.images)}
    return [run for run in runs if not is_own(run, images)]


def warn_of_clash(plan: Plan, records: Records, warn: Warn) -> None:
    """Warns if another project has lately stored its nights among this one's."""
    own = {job_note("good", job_id) for job_id in plan.jobs}
    strangers = records.read_all(LastGood, (name for name in records.named("good-") if name not in own)).values()
    for date in sorted({good.date for good in strangers} & set(records.dates()[-_RECENT:]), reverse=True)[:1]:
        if images := sorted({r.image for run in foreign_runs(plan.project, records.runs(date)) for r in run.images}):
            warn(
                f"another project, which builds {', '.join(images)}, keeps its records and caches under the same name, "
                f"{plan.project.config.name!r}, where their locks can collide; give one of them a `name` of its own"
            )
