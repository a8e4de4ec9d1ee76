"""Finds out, before anything is built, whatever can be known to stop a run."""

import functools
from collections.abc import Sequence

from nightly.config.lock import Lock
from nightly.night.choosing import Work
from nightly.night.engine import Engine
from nightly.night.request import Options
from nightly.night.reuse import Preview
from nightly.store.store import Store
from nightly.support import stop
from nightly.support.errors import NightlyError, UsageError
from nightly.support.failures import Warn


def warn_of_refs(store: Store, work: Work, refs: Sequence[str] | None, warn: Warn) -> None:
    """Warns that a commit which was picked by hand, and may be unreviewed, is about to become the nightly."""
    if refs and not store.scope and any(job.moving_tags for job in work.jobs):
        warn(
            f"the images of --ref {' '.join(refs)} will take the moving tags if they pass; "
            "to try a commit without publishing it as the nightly, stop now and add --scope NAME"
        )


def guard_published(store: Store, work: Work, preview: Preview, warn: Warn) -> None:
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
    earlier = None if work.amends else records.read(Lock, f"lock-{lock.date}")
    if earlier and any(lock.sources.get(name, source) != source for name, source in earlier.sources.items()):
        warn(f"night {lock.date} has run before with other commits; from now on `--night {lock.date}` means this run's")


def preflight(store: Store, engine: Engine, work: Work, options: Options, preview: Preview) -> None:
    """Tries the sources, builders, push access and engine, each only if the run will need it."""
    if (unresolved := work.plan.lock.source_errors) and not any(job.build for job in work.jobs):
        raise NightlyError("\n".join(unresolved))
    jobs = [job for job in work.jobs if preview.results[job.id].status != "failed"]
    digests = {job.id: preview.results[job.id].digest for job in jobs}
    to_build = [job.build for job in jobs if job.build and (options.check_reproducible or not digests[job.id])]
    if builds := [build for build in dict.fromkeys(to_build) if build.key not in work.left_to_others]:
        repositories = sorted({job.name for job in jobs} | {f"{store.name}-records"})
        access = stop.spawn(functools.partial(stop.in_parallel, store.images.check_push_access, repositories))
        engine.builds.prepare(builds)
        stop.result(access)
    engine.checks.prepare(jobs, digests)
