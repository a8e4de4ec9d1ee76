"""A night from top to bottom. `plan` goes through the first stages only."""

import contextlib
import uuid
from collections.abc import Callable, Mapping, Sequence

from nightly.config.lock import Lock
from nightly.night import choosing, locking
from nightly.night.choosing import Work
from nightly.night.engine import MakeEngine, docker_engine
from nightly.night.job import JobRun, Run
from nightly.night.journal import Journal
from nightly.night.locking import starting_points
from nightly.night.preflight import guard_published, guard_real_tags, preflight, warn_of_clash, warn_of_pauses
from nightly.night.request import Observer, Options, Request
from nightly.night.reuse import Reuse
from nightly.night.scheduler import schedule
from nightly.night.workspace import Workspace
from nightly.plan.model import Job, Plan
from nightly.plan.tree import Snapshots
from nightly.publish.reconcile import Publisher
from nightly.publish.restore import restore_pruned
from nightly.records.record import Failure, JobId, Record, Result, lane_times, merge
from nightly.records.records import Records
from nightly.records.store import Logs, Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import collecting_warnings, logger, only_warning
from nightly.support.state import State, WhenHeld

Refresh = Callable[[Work], Work]  # takes a run that is about to begin
Recover = Callable[[Work, Record], Record]  # takes a run that has ended, and gives its record as it then stands
_BUNDLED_AT_ONCE = 30  # nights


def run_night(
    space: Workspace, request: Request, observer: Observer, when_held: WhenHeld, refresh: Refresh, recover: Recover
) -> Record:
    """Runs `nightly build`, and gives its record."""
    if not (cells := choose_cells(space, request)):
        return _nothing_to_do(request, observer)
    space.project.require_check_variables()
    space.take_scope_of(request.lock, is_repair=request.is_repair)
    records = []
    with space.state.hold(when_held, observer.say), collecting_warnings() as warnings:
        space.store.set_clock()
        for work in lock_and_plan(space, request, cells):
            observer.say(_headline(work.plan.lock, space.store.scope))
            record = run_jobs(space.store, space.state, refresh(work), request.options, observer)
            records.append(record if work.shard or stop.requested() else recover(work, record))
            if stop.requested():
                break
    return _joined(records, warnings)


def plan_night(space: Workspace, request: Request, observer: Observer) -> Record:
    """Runs `nightly plan`, and gives what `build` would do."""
    if not (cells := choose_cells(space, request)):
        return _nothing_to_do(request, observer)
    space.take_scope_of(request.lock, is_repair=request.is_repair)
    space.store.set_clock()
    works = lock_and_plan(space, request, cells)
    previews = [(work.plan.lock, Reuse(space.store, work).preview()) for work in works]
    return _joined([Record(lock=lock, images=list(preview.results.values())) for lock, preview in previews])


def choose_cells(space: Workspace, request: Request) -> set[str]:
    """Finds every mistake in the files and the options that needs no network, and gives the chosen cells."""
    cells = choosing.cell_names(space, request.selection)
    offline = space.planner.offline()
    for job in choosing.jobs_of(offline, cells, request.selection.images):
        offline.baseline(request.options.against, job.cell)
    return cells


def lock_and_plan(space: Workspace, request: Request, cells: set[str]) -> list[Work]:
    """Makes or finds the lock, plans from it, and picks the jobs. Only `--failed` can take up several nights."""
    works = []
    for start in starting_points(space, request, cells):
        lock = locking.lock_sources(space, start.choice, start.lock)
        if not (space.store.scope or request.lock.refs):
            lock = locking.carried_over(space.store.records, lock)
            if request.options.force and not request.is_repair and space.project.config.recover.hold:
                lock = locking.with_standing_holds(space.store.records, lock, cells)
        if not space.store.scope:
            lock.scope = ""  # it is published, so its replays are real nights too
        plan = locking.plan_from(space, lock, engine_bases=not space.store.in_registry)
        works.append(choosing.work_for(plan, cells, request, start.only, amends=start.amends))
    locking.write_lock(works[-1].plan.lock, request.lock)
    return works


def run_jobs(
    store: Store,
    state: State,
    work: Work,
    options: Options,
    observer: Observer,
    *,
    recorded: bool = True,
    make_engine: MakeEngine = docker_engine,
) -> Record:
    """Builds, checks and publishes the jobs. A run that is not `recorded` is no part of any night."""
    lock, config = work.plan.lock, work.plan.project.config
    if not work.jobs:
        return Record(lock=lock)
    run_id = uuid.uuid4().hex[:8]
    with collecting_warnings() as warnings:
        for warning in work.warnings:
            logger.warning(warning)
        logs = Logs(store, state, lock.date, run_id)
        journal = Journal(store.records, work, run_id, warnings)
        reuse, publisher = Reuse(store, work), Publisher(store, work.plan)

        restore_pruned(store, config)
        preview = reuse.preview()
        if recorded:
            guard_published(store, work, preview)
            guard_real_tags(store, work)
            warn_of_clash(work.plan, store.records)
            warn_of_pauses(work, reuse)
        with state.scratch() as folder:
            engine = make_engine(config, store, state, options, Snapshots(folder), logs)
            publisher.reconciler.prepare()
            preflight(store, engine, work, options, preview)
            if recorded:
                journal.open()
                reuse.forget_images()
            run = Run(work, options, store, engine, reuse, publisher, logs, journal, observer)
            try:
                seconds = _last_seconds(reuse, preview.results)
                for job in work.jobs:
                    observer.planned(job.id, job.needs, seconds[job.id] or None)
                schedule(work.jobs, config.variants, seconds, lambda ready: JobRun(run, ready).run())
            finally:
                journal.close(state.logs)
                engine.builds.finish()
        if recorded and not work.shard:
            _tidy_up(store, work, publisher)
    return journal.record()


def _tidy_up(store: Store, work: Work, publisher: Publisher) -> None:
    """Mends what other runs, prunes and outages did to this run's tags, and bundles the records of finished nights."""
    with contextlib.suppress(stop.Interrupted):
        stop.check()
        with only_warning("make sure that no other machine has undone this run's tags"):
            store.records.refresh()
            restore_pruned(store, work.plan.project.config)
            publisher.reconcile({job.cell.name for job in work.jobs})
        with only_warning("bundle the records of earlier nights"):
            stop.in_parallel(store.records.bundle, store.records.dates()[-_BUNDLED_AT_ONCE:-1])


def _last_seconds(reuse: Reuse, preview: Mapping[JobId, Result]) -> dict[JobId, float | None]:
    """How long each job's build took last: nothing if it is reused, and None if that is unknown."""
    by_key: dict[str | None, float] = {}
    for job_id, result in preview.items():
        if (good := reuse.last_good(job_id)) and good.spans:
            by_key[result.key] = max(span.seconds for span in good.spans)
    return {job_id: 0 if result.digest else by_key.get(result.key) for job_id, result in preview.items()}


def _headline(lock: Lock, scope: str) -> str:
    commits = "".join(f", {name} {source.label}" for name, source in lock.sources.items())
    return f"night {lock.date}{f' in scope {scope}' if scope else ''}{commits}"


def _joined(records: list[Record], warned: Sequence[str] = ()) -> Record:
    """One record for the runs of several nights, under the lock of the last."""
    images = list({result.job_id: result for record in records for result in record.images}.values())
    warnings = list(dict.fromkeys([*warned, *(warning for record in records for warning in record.warnings)]))
    joined = records[-1].model_copy()
    joined.images, joined.warnings, joined.lanes = images, warnings, lane_times(images)
    joined.shards = [shard for record in records for shard in record.shards]
    return joined


def _nothing_to_do(request: Request, observer: Observer) -> Record:
    observer.say(f"no cell differs from {request.selection.changed_since}")
    return Record(lock=Lock.read(request.lock.file) if request.lock.file else Lock.at(now()))


def judge(plan: Plan, jobs: Sequence[Job], records: Records) -> Record:
    """The record of these jobs, from what their runs stored. One that stored nothing has failed."""
    lock = plan.lock
    # Another run in the same hour has another lock, and its results do not count.
    night = merge(lock, (run for run in records.runs(lock.date) if run.lock.time == lock.time))
    reported = {result.job_id: result for result in night.images if result.finished}
    silent = [_never_reported(job) for job in jobs if job.id not in reported]
    if silent:  # so that `status` shows them and `--failed` takes them up
        if lock.date not in records.dates():
            records.save_lock(lock)
        records.add_run(Record(lock=lock, images=silent))
    results = reported | {result.job_id: result for result in silent}
    images = [results[job.id] for job in jobs]
    with only_warning("bundle the night's records"):
        records.bundle(lock.date)
    return Record(
        lock=night.lock, images=images, shards=night.shards, lanes=lane_times(images), warnings=night.warnings
    )


def _never_reported(job: Job) -> Result:
    # A job that lacks a source for all its images stops before it writes a record.
    reason = job.error or "never reported: its job was cancelled, died or did not start"
    result = job.blank_result()
    result.end("failed", reason, Failure(cause="input" if job.error else "builder"))
    result.finished = now()
    return result
