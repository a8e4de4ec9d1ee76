"""Takes old downloads anew before a night, in a trial. The night builds on the new layers only if that passes."""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from nightly.config.lock import night_time
from nightly.contents.packages import changed_packages
from nightly.night import locking
from nightly.night.choosing import Work
from nightly.night.context import Context
from nightly.night.request import Observer, Request
from nightly.night.reuse import WITHDRAWN, Reuse
from nightly.night.trials import Trials, required_checks, trial_work
from nightly.night.workspace import Workspace
from nightly.plan.model import Job, Plan
from nightly.publish.reconcile import Publisher
from nightly.records.kinds import Forced
from nightly.records.record import JobId, Result
from nightly.records.records import read_latest_results
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError

_MOST_PACKAGES = 20  # in a warning


def before_night(space: Workspace, request: Request, observer: Observer, work: Work) -> Work:
    """Gives the work with the builds that were refreshed, and a warning for those that were not."""
    context = Context(space.store, space.state, space.planner, observer)
    store, config = context.store, work.plan.project.config
    if store.scope or request.is_repair or work.forced or work.shard or not _due(Reuse(store, work), work):
        return work
    plan = work.plan
    if config.recover.hold:  # a head that is known to be broken would fail every refresh
        cells = {job.cell.name for job in plan.jobs.values()}
        plan = context.planner.plan(locking.with_standing_holds(store.records, plan.lock, cells))
    reuse = Reuse(store, Work(plan, list(plan.jobs.values())))
    due = _due(reuse, replace(work, plan=plan, jobs=[plan.jobs[job.id] for job in work.jobs]))
    due -= _keys_under(plan, _fixed_jobs(reuse, plan))
    chosen = {job.id for job in work.jobs}
    stale = [job for job in _built_on(plan, due) if job.id in chosen]
    if not stale:
        return work

    context.observer.say(f"refresh: taking the downloads of {_names(stale)} anew")
    trials = Trials(context, "")
    trial = trial_work(plan, {job.id for job in stale}, required_checks)
    trial = replace(trial, forced=_keys(stale), left_to_others=work.left_to_others, defers_adoption=True)
    results = {result.job_id: result for result in trials.run(trial, request.options).images}
    trials.leave_to_prune([results[job.id] for job in stale])

    failed = [job for job in stale if not results[job.id].good]
    # An image that was failing before must not keep the others' downloads old.
    before = read_latest_results(store.records, {job.id for job in failed})
    newly_failed = [job for job in failed if job.id in before and before[job.id].result.good]
    given_up = _built_on(plan, _keys_under(plan, newly_failed) & _keys(stale))
    adopted = [job for job in stale if results[job.id].good and job not in given_up]
    for job in reversed(adopted):  # children first, so that after a kill the parent is still due
        _adopt(Publisher(store, plan), job, results[job.id], plan.lock.date)
    warnings = _warnings(context, [job for job in stale if job not in adopted], results)
    return replace(work, refreshed={job.id: results[job.id] for job in adopted}, warnings=warnings)


def _due(reuse: Reuse, work: Work) -> frozenset[str]:
    """The keys of the builds whose downloads have reached the age for a refresh."""
    limit, tonight = work.plan.project.config.build.refresh, night_time(work.plan.lock.date)
    refreshed = stop.in_parallel(reuse.last_refreshed, work.jobs)
    ages = [(tonight - night_time(night)).total_seconds() for night in refreshed]
    return _keys(job for job, age in zip(work.jobs, ages, strict=True) if age >= limit) - work.left_to_others


def _fixed_jobs(reuse: Reuse, plan: Plan) -> list[Job]:
    """The jobs that may get no other image: a rollback withdrew theirs, or their dated tags are given."""
    results = reuse.preview().results
    return [job for job in plan.jobs.values() if results[job.id].reason == WITHDRAWN or reuse.dated_tags(job)]


def _keys(jobs: Iterable[Job]) -> frozenset[str]:
    return frozenset(job.build.key for job in jobs if job.build)


def _keys_under(plan: Plan, jobs: Iterable[Job]) -> frozenset[str]:
    """The keys of these jobs, and of all that they are built on."""
    return _keys(plan.with_needs({job.id for job in jobs}))


def _built_on(plan: Plan, keys: Collection[str]) -> list[Job]:
    """The jobs of these keys, and all that are built on them, each after those that it needs."""
    found: dict[JobId, Job] = {}
    for job in plan.with_needs(set(plan.jobs)):
        if job.build and (job.build.key in keys or any(need in found for need in job.needs)):
            found[job.id] = job
    return list(found.values())


def _names(jobs: Iterable[Job]) -> str:
    return ", ".join(dict.fromkeys(job.name for job in jobs))


def _adopt(publisher: Publisher, job: Job, result: Result, date: str) -> None:
    assert result.digest and result.own_tag
    forced = Forced(cache_bust=result.cache_bust, date=date, digest=result.digest, written=now())
    publisher.adopt_forced(job, result.own_tag, forced)


def _warnings(context: Context, jobs: Sequence[Job], results: Mapping[JobId, Result]) -> list[str]:
    """For each cell whose refresh failed, says why, and which packages it would have changed."""
    warnings = []
    for cell in dict.fromkeys(job.cell.name for job in jobs):
        own = [results[job.id] for job in jobs if job.cell.name == cell]
        reasons = [f"{result.image} {result.status}: {result.reason}" for result in own if not result.good]
        if not reasons:
            continue  # it shares an image with a cell that failed, and that one's warning tells
        warning = f"the refresh of {cell} failed, so the old downloads stay in use: {reasons[0]}"
        if changes := list(dict.fromkeys(change for result in own for change in _changes(context, result))):
            more = f", and {len(changes) - _MOST_PACKAGES} more" if len(changes) > _MOST_PACKAGES else ""
            warning += f"; packages that differ: {', '.join(changes[:_MOST_PACKAGES])}{more}"
        warnings.append(warning)
    return warnings


def _changes(context: Context, result: Result) -> list[str]:
    good = context.store.records.last_good(result.job_id)
    if result.digest and good and good.result.digest:
        with contextlib.suppress(NightlyError):  # the old image may be gone
            changes = changed_packages(context.store, result.image, good.result.digest, result.digest, context.state)
            return list(map(str, changes))
    return []
