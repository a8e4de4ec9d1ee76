"""A night from top to bottom. `plan` goes through the first stages only."""

import uuid
from collections.abc import Mapping
from statistics import mean

from nightly.config.lock import Lock
from nightly.night import choosing, locking
from nightly.night.choosing import Work
from nightly.night.engine import MakeEngine, docker_engine
from nightly.night.job import JobRun, Tools
from nightly.night.journal import Journal
from nightly.night.observer import Observer, Warnings
from nightly.night.preflight import guard_published, preflight
from nightly.night.request import Options, Request
from nightly.night.reuse import Reuse
from nightly.night.scheduler import Node, schedule
from nightly.night.workspace import Workspace
from nightly.plan.snapshots import Snapshots
from nightly.publish.publisher import Publisher
from nightly.store.logs import Logs
from nightly.store.record import JobId, Record, Result, now
from nightly.store.state import State, WhenHeld
from nightly.store.store import Store


def run_night(space: Workspace, request: Request, observer: Observer, when_held: WhenHeld) -> Record:
    """Runs `nightly build`, and gives its record."""
    if not (cells := choose_cells(space, request)):
        return _nothing_to_do(request, observer)
    with space.state.hold(when_held, observer.say):
        work = lock_and_plan(space, request, cells)
        _announce(work.plan.lock, space.store.scope, observer)
        return run_jobs(space.store, space.state, work, request.options, observer)


def plan_night(space: Workspace, request: Request, observer: Observer) -> Record:
    """Runs `nightly plan`, and gives what `build` would do."""
    if not (cells := choose_cells(space, request)):
        return _nothing_to_do(request, observer)
    work = lock_and_plan(space, request, cells)
    preview = Reuse(space.store, work.forced).preview(work.jobs)
    return Record(lock=work.plan.lock, images=list(preview.results.values()))


def choose_cells(space: Workspace, request: Request) -> set[str]:
    """Finds every mistake in the files and the options that needs no network, and gives the chosen cells."""
    cells = choosing.cell_names(space, request.selection)
    offline = space.planner.offline()
    for job in choosing.jobs_of(offline, cells, request.selection.images):
        offline.baseline(request.options.against, job.cell)
    return cells


def lock_and_plan(space: Workspace, request: Request, cells: set[str]) -> Work:
    """Makes or finds the lock, plans from it, and picks the jobs to do."""
    choice, failed = request.lock, request.selection.failed
    given = Lock.read(choice.file) if choice.file else None
    earlier = space.recorded_night(given.date if given else choice.night) if choice.night or failed else None
    lock = locking.lock_sources(space, choice, given or (earlier.lock if earlier else None))
    plan = locking.plan_from(space, lock, engine_bases=not space.store.in_registry)
    locking.write_lock(plan.lock, choice)
    unfinished = {result.job_id for result in earlier.images if not result.good} if earlier and failed else None
    return choosing.work_for(plan, cells, request, unfinished)


def run_jobs(
    store: Store,
    state: State,
    work: Work,
    options: Options,
    observer: Observer,
    recorded: bool = True,
    make_engine: MakeEngine = docker_engine,
) -> Record:
    """Builds, checks and publishes the jobs. A run that is not `recorded` is no part of any night."""
    lock, config = work.plan.lock, work.plan.project.config
    if not work.jobs:
        return Record(lock=lock)
    run_id, warn = uuid.uuid4().hex[:8], Warnings(observer)
    logs = Logs(store, state, lock.date, run_id, warn)
    journal = Journal(store.records, lock, work.jobs, run_id, warn)
    reuse = Reuse(store, work.forced)

    preview = reuse.preview(work.jobs)
    if recorded:
        guard_published(store, work, preview, warn)
    with state.scratch() as folder:
        engine = make_engine(config, store, state, options, Snapshots(folder), logs, warn)
        preflight(store, engine, work, options, preview)
        if recorded:
            journal.open()
        tools = Tools(work, options, store, engine, reuse, Publisher(store, work.plan, warn), logs, journal, observer)
        try:
            seconds = _expected_seconds(reuse, preview.results)
            schedule(work.jobs, config.variants, seconds, lambda turn: JobRun(tools, turn).run())
        finally:
            record = journal.close(state.logs)
            engine.builds.finish()
    return record


def _expected_seconds(reuse: Reuse, preview: Mapping[JobId, Result]) -> dict[Node, float]:
    """How long each job may take, from its last real build. One that has none counts as average."""
    by_key: dict[str | None, float] = {}
    for job_id, result in preview.items():
        if (good := reuse.last_good(job_id)) and good.spans:
            by_key[result.key] = max(span.seconds for span in good.spans)
    usual = mean(by_key.values()) if by_key else 1
    return {job_id: 0 if result.digest else by_key.get(result.key, usual) for job_id, result in preview.items()}


def _announce(lock: Lock, scope: str, observer: Observer) -> None:
    commits = "".join(f", {name} {source.label}" for name, source in lock.sources.items())
    observer.say(f"night {lock.date}{f' in scope {scope}' if scope else ''}{commits}")


def _nothing_to_do(request: Request, observer: Observer) -> Record:
    observer.say(f"no cell differs from {request.selection.changed_since}")
    return Record(lock=Lock.read(request.lock.file) if request.lock.file else Lock.at(now()))
