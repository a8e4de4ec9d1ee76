"""Finds out, before anything is built, whatever can be known to stop a run."""

from collections.abc import Collection

from nightly.config.model import Config
from nightly.config.project import Project
from nightly.night.choosing import Work
from nightly.night.engine import Engine
from nightly.night.request import Options
from nightly.night.reuse import Preview, Reuse
from nightly.plan.model import Plan
from nightly.publish.wanted import MAIN, History, Tag, wanted
from nightly.records import kinds
from nightly.records.record import Record, all_results
from nightly.records.records import RECENT_NIGHTS, Records
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.errors import NightlyError, UsageError, logger
from nightly.support.secrets import without_credentials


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
    surely_own = [run for run in runs if is_own(run, config.images)]
    images = {*config.images, *(result.image for result in all_results(surely_own))}
    return [run for run in runs if not is_own(run, images)]


def warn_of_clash(plan: Plan, records: Records) -> None:
    """Warns if another project has lately stored its nights among this one's."""
    own = {kinds.GOOD.name(kinds.job_id(job_id)) for job_id in plan.jobs}
    strangers = records.read_all(kinds.GOOD, sorted(set(records.named(kinds.GOOD)) - own)).values()
    dates = {good.date for good in strangers}.intersection(records.dates()[-RECENT_NIGHTS:])
    if not dates:
        return
    foreign = foreign_runs(plan.project, records.runs(max(dates)))
    if images := sorted({result.image for result in all_results(foreign)}):
        logger.warning(
            f"another project, which builds {', '.join(images)}, keeps its records and caches under the same name, "
            f"{plan.project.config.name!r}, where their locks can collide; give one of them a `name` of its own"
        )


def warn_of_pauses(work: Work, reuse: Reuse) -> None:
    """Says which of the run's cells keep their moving tags where a rollback left them."""
    for cell in dict.fromkeys(job.cell.name for job in work.jobs):
        if night := reuse.paused_at(cell):
            logger.warning(
                f"{cell} is paused: its moving tags stay with night {night} until `nightly resume --cell {cell}`"
            )


def guard_real_tags(store: Store, work: Work) -> None:
    """Stops a scope whose name, put before one of its tags, spells a tag of the real nights."""
    if not store.scope:
        return
    records = store.records.scoped("")
    history = History(records.all_last_good(), {}, records.stands, list(records.read_all(kinds.RETAG).values()))
    real = set(wanted(history)[MAIN])
    real.update(Tag(job.name, tag) for job in work.plan.jobs.values() for tag in (*job.tags, *job.moving_tags))
    references = {(store.images.name(image), tag) for image, tag in real}
    for job in work.jobs:
        for tag in map(store.public_tag, (*job.tags, *job.moving_tags)):
            if (store.images.name(job.name), tag) in references:
                raise UsageError(f"the scope {store.scope} would take the real tag {job.name}:{tag}; rename the scope")


def guard_published(store: Store, work: Work, preview: Preview) -> None:
    """Stops a second run in a night's hour that would turn what that night published into failures."""
    lock, records = work.plan.lock, store.records
    if lock.date not in records.dates():
        return
    if preview.refused and (night := records.find_night(lock.date)):
        published = {result.job_id for result in night.images if result.good}
        if clashes := sorted({preview.results[job_id].reason for job_id in preview.refused & published}):
            advice = f"`--night {lock.date} --failed` finishes that night and leaves what it published"
            advice = "the change reaches images that this night has published" if work.amends else advice
            raise UsageError("\n".join([*clashes[:10], advice]))
    earlier = None if work.amends else records.read(kinds.LOCK, lock.date)
    if earlier and any(lock.sources.get(name, source) != source for name, source in earlier.sources.items()):
        logger.warning(
            f"night {lock.date} has run before with other commits; from now on `--night {lock.date}` means this run's"
        )


def preflight(store: Store, engine: Engine, work: Work, options: Options, preview: Preview) -> None:
    """Tries the sources, builders, push access and engine, each only if the run will need it."""
    guard_storage(store)
    guard_private_storage(store, work.plan.project.config)
    unresolved = work.plan.lock.source_errors(work.plan.project.config.sources)
    if unresolved and not any(job.build for job in work.jobs):
        raise NightlyError("\n".join(unresolved))
    jobs = [job for job in work.jobs if preview.results[job.id].status not in ("failed", "paused")]
    digests = {job.id: preview.results[job.id].digest for job in jobs}
    to_build = [job.build for job in jobs if job.build and (options.check_reproducible or not digests[job.id])]
    if builds := [build for build in dict.fromkeys(to_build) if build.key not in work.left_to_others]:
        stop.in_parallel(store.images.check_push_access, sorted({job.name for job in jobs}))
        (store.storage or store.images).check_push_access(f"{store.name}-records")
        engine.builds.prepare(builds)
    engine.checks.prepare(jobs, digests)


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


def guard_storage(store: Store) -> None:
    """Raises if `storage` is new and the records are still in the registry, where no rollback would be heeded."""
    if store.storage is store.registry or not (store.storage and store.registry) or store.records.names:
        return
    name = f"{store.name}-records"
    if store.registry.tags(name):
        raise UsageError(
            f"`storage` has no records, and {store.registry.name(name)} has. Copy them first, as with "
            f"`crane copy --all-tags {store.registry.name(name)} {store.storage.name(name)}`, and likewise the caches"
        )
