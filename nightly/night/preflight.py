"""Finds out, before anything is built, whatever can be known to stop a run."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from nightly.config.lock import Lock
from nightly.config.model import Config
from nightly.config.project import Project
from nightly.plan.model import Job, Plan
from nightly.records import kinds
from nightly.records.history import MAIN, Tag
from nightly.records.loading import load_history
from nightly.records.queries import RECENT_NIGHTS
from nightly.records.record import Record, Result
from nightly.records.records import Records
from nightly.records.store import Store
from nightly.support.errors import UsageError, logger
from nightly.support.secrets import without_credentials


class Kinship(NamedTuple):
    """What tells whether a run is this project's, or another's that has the same name."""

    is_related: bool  # by a cell or an upstream
    images: frozenset[str]

    @classmethod
    def of(cls, project: Project, run: Record) -> "Kinship":
        """Compares a run with the project."""
        ours = {source.pypi or without_credentials(source.git or "") for source in project.config.sources.values()}
        theirs = {source.pypi or source.git for source in run.lock.sources.values()}
        cells = run.by_cell()
        is_related = bool(ours & theirs) or not (ours and theirs) or any(cell.name in cells for cell in project.cells)
        return cls(is_related, frozenset(result.image for result in run.images))


def foreign(project: Project, runs: Collection[Kinship]) -> set[Kinship]:
    """Those of the runs that have no image in common with the project, or else neither a cell nor an upstream."""
    related = [run for run in runs if run.is_related]
    # An image that has left the configuration is known by the runs that it shared with one that has not.
    known = set(project.config.images)
    known = known.union(*(run.images for run in related if run.images & known))
    return set(runs) - {run for run in related if run.images & known or not run.images}


def warn_of_other_jobs(plan: Plan, records: Records) -> None:
    """Warns of another project that stores its nights among this one's, and once of a cell that has left the matrix."""
    own = {kinds.GOOD.name(kinds.job_id(job_id)) for job_id in plan.jobs}
    others = records.read_all(kinds.GOOD, sorted(set(records.named(kinds.GOOD)) - own)).values()
    earlier = [date for date in records.dates() if date != plan.lock.date][-RECENT_NIGHTS:]
    night = next(records.runs_back({good.date for good in others} & {*earlier, plan.lock.date}), None)
    if not night:
        return
    strangers = foreign(plan.project, [Kinship.of(plan.project, run) for run in night.runs.values()])
    if images := sorted(frozenset().union(*(run.images for run in strangers))):
        logger.warning(
            f"another project, which builds {', '.join(images)}, keeps its records and caches under the same name, "
            f"{plan.project.config.name!r}, where their locks can collide; give one of them a `name` of its own"
        )
    elif [night.lock.date] == earlier[-1:]:
        for cell in sorted({good.result.cell for good in others if good.date == night.lock.date} - plan.cell_names):
            logger.warning(f"{cell} has left the matrix, so its tags no longer move")


def guard_real_tags(store: Store, plan: Plan, jobs: Iterable[Job]) -> None:
    """Stops a scope whose name, put before one of its tags, spells a tag of the real nights."""
    real = set(load_history(store.scoped(""), recent=1).tags()[MAIN])
    real.update(Tag(job.name, tag) for job in plan.jobs.values() for tag in (*job.tags, *job.moving_tags))
    references = {(store.images.name(image), tag) for image, tag in real}
    for job in jobs:
        for tag in map(store.public_tag, (*job.tags, *job.moving_tags)):
            if (store.images.name(job.name), tag) in references:
                raise UsageError(f"the scope {store.scope} would take the real tag {job.name}:{tag}; rename the scope")


def guard_published(night: Record, lock: Lock, previews: Iterable[Result], *, changes_refs: bool) -> None:
    """Stops a second run in a night's hour that would turn what that night published into failures."""
    published = {result.job_id for result in night.images if result.good}
    refused = [result for result in previews if result.status == "failed" and result.key]
    if clashes := sorted({result.reason for result in refused if result.job_id in published}):
        advice = f"`--night {lock.date} --failed` finishes that night and leaves what it published"
        advice = "the change reaches images that this night has published" if changes_refs else advice
        raise UsageError("\n".join([*clashes[:10], advice]))
    if not changes_refs and any(lock.sources.get(name, one) != one for name, one in night.lock.sources.items()):
        logger.warning(
            f"night {lock.date} has run before with other commits; from now on `--night {lock.date}` means this run's"
        )


def guard_private_storage(store: Store, config: Config) -> None:
    """Raises if strangers can read the caches or the records. Call it before a lock, log or layer is stored."""
    if config.allow_public_storage or not store.storage:
        return
    for name in (f"{store.name}-records", f"{store.name}-cache"):
        if store.storage.repository(name).is_public():
            raise UsageError(
                f"anyone can read {store.storage.name(name)}, and caches and records hold sources, patches and logs. "
                "Make it private, or set `storage` to a private namespace, "
                "or set `allow-public-storage: true` if nothing in your builds is secret"
            )
