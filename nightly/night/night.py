"""A night from top to bottom, as `build`, `plan` and `verdict` ask for it."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from nightly.attempt.model import Observer
from nightly.config.lock import Lock
from nightly.night import choosing, locking
from nightly.night.context import REAL, Context, Outside
from nightly.night.first_inputs import FirstInputs
from nightly.night.preflight import guard_private_storage, guard_real_tags, warn_of_other_jobs
from nightly.night.request import Request
from nightly.night.run import Run, record_of, save_lock
from nightly.night.workspace import Workspace
from nightly.plan.model import Job, Plan
from nightly.publish.restore import restore_pruned
from nightly.records.home import leave_signpost, require_own_records
from nightly.records.kinds import NightBundle
from nightly.records.queries import lane_times
from nightly.records.record import Failure, JobId, Record, Result
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import collecting_warnings, only_warning
from nightly.support.state import WhenHeld

_BUNDLED_AT_ONCE = 30  # nights


def run_night(
    space: Workspace, request: Request, observer: Observer, when_held: WhenHeld = "fail", outside: Outside = REAL
) -> Record:
    """Runs `nightly build`, and gives its record."""
    if not (cells := choose_cells(space, request)):
        return _nothing_to_do(request, observer)
    space.project.require_check_variables()
    space.take_scope_of(request.lock, is_repair=request.is_repair)
    store, records = space.store, []
    with space.state.hold(when_held, observer.say), collecting_warnings() as warnings:
        store.set_clock()
        for plan, chosen in lock_and_plan(space, request, cells):
            observer.say(_headline(plan.lock, store.scope))
            if not chosen or stop.requested():
                records.append(Record(lock=plan.lock))
                continue
            _guard(store, plan, chosen)
            context = Context(space, plan, request.options, observer, outside, {job.cell for job in chosen})
            if request.selection.shard:
                records.append(_run_shard(context, request, chosen, warnings))
            else:
                records.append(Run(context, request, chosen).run(warnings))
        with contextlib.suppress(stop.Interrupted), only_warning("bundle the records of earlier nights"):
            stop.check()
            stop.in_parallel(store.records.bundle, store.records.dates()[-_BUNDLED_AT_ONCE:-1])
    return _joined(records, warnings)


def plan_night(space: Workspace, request: Request, observer: Observer) -> Record:
    """Runs `nightly plan`, and gives what `build` would do."""
    if not (cells := choose_cells(space, request)):
        return _nothing_to_do(request, observer)
    space.take_scope_of(request.lock, is_repair=request.is_repair)
    space.store.set_clock()
    records = []
    for plan, chosen in lock_and_plan(space, request, cells):
        context = Context(space, plan, request.options, observer, REAL, {job.cell for job in chosen})
        results: dict[JobId, Result] = {}
        for attempt, preview in Run(context, request, chosen).previews():
            results |= {
                job.id: _planned(space.store, job, preview[job.id]) for job in attempt.jobs if job.id in attempt.targets
            }
        records.append(Record(lock=plan.lock, images=[results[job.id] for job in plan.with_needs(chosen)]))
    record = _joined(records)
    builders: dict[str | None, str] = {}  # the first cell that builds each key
    for result in record.images:
        if result.status == "build" and builders.setdefault(result.key, result.cell) != result.cell:
            result.end("reuse", f"shares the build of {builders[result.key]}")
    return record


def _planned(store: Store, job: Job, result: Result) -> Result:
    if result.status in ("build", "reuse"):
        tags = job.tags if result.paused else job.tags + job.moving_tags
        result.tags = [store.public_reference(job.name, tag) for tag in tags]
    elif result.status != "paused":
        result.status = "failed"
    return result


def choose_cells(space: Workspace, request: Request) -> set[str]:
    """Finds every mistake in the files and the options that needs no network, and gives the chosen cells."""
    cells = choosing.cell_names(space, request.selection)
    offline = space.planner.offline()
    for job in choosing.jobs_of(offline, cells, request.selection.images):
        offline.baseline(request.options.against, job.cell)
    return cells


def lock_and_plan(space: Workspace, request: Request, cells: set[str]) -> list[tuple[Plan, set[JobId]]]:
    """Makes or finds the lock, plans from it, and picks the jobs. Only `--failed` can take up several nights."""
    nights = []
    for night in locking.nights_to_run(space, request, cells):
        lock = locking.lock_sources(space, night.choice, night.lock)
        if not space.store.scope:
            lock.scope = ""  # it is published, so its replays are real nights too
        plan = locking.plan_from(space, lock, engine_bases=not space.store.in_registry)
        nights.append((plan, choosing.chosen_jobs(plan, cells, request.selection, night.only)))
    locking.write_lock(plan.lock, request.lock)
    return nights


def _guard(store: Store, plan: Plan, chosen: set[JobId]) -> None:
    """Refuses a run that would leak, or take what is not its own."""
    require_own_records(store, to_write=False)
    guard_private_storage(store, plan.project.config)
    if store.scope:
        guard_real_tags(store, plan, plan.with_needs(chosen))
    else:
        require_own_records(store, to_write=True)
        leave_signpost(store)
    warn_of_other_jobs(plan, store.records)
    restore_pruned(store, plan.project.config)


def _run_shard(context: Context, request: Request, chosen: set[JobId], warnings: list[str]) -> Record:
    """One shard of each of these jobs that has shards, after the whole of all that they need. Nothing gets a tag."""
    executor, plan = context.executor, context.plan
    sharded = {job_id for job_id in chosen if context.config.images[job_id.image].shards}
    sharded = sharded.difference(*(job.needs for job in plan.with_needs(sharded)))
    first = FirstInputs(context, request, context.store.records.find_night(context.date), ())
    attempts = []
    for job_id in sorted(sharded):
        attempt = context.attempt(first.of(plan.jobs[job_id]), [job_id])
        jobs = [*attempt.jobs[:-1], replace(attempt.jobs[-1], checks=())]
        attempts.append(replace(attempt, jobs=jobs, shard=request.selection.shard))
    with executor.running():
        executor.prepare(attempts)
        context.journal.open(warnings)
        save_lock(context, request)
        outcomes = list(map(executor.submit, attempts))
    context.journal.close(context.state.logs)
    record = record_of(context)
    stop.check()
    record.images = [result for outcome in outcomes for result in stop.result(outcome).values() if result.purpose]
    return record


def _headline(lock: Lock, scope: str) -> str:
    commits = "".join(f", {name} {source.label}" for name, source in lock.sources.items())
    return f"night {lock.date}{f' in scope {scope}' if scope else ''}{commits}"


def _joined(records: list[Record], warned: Sequence[str] = ()) -> Record:
    """One record for the runs of several nights, under the lock of the last."""
    joined = Record(lock=records[-1].lock, warnings=list(warned))
    for record in records:
        joined.images += record.images
        joined.attempts += record.attempts
        joined.shards += record.shards
        joined.warnings += record.warnings
    joined.warnings, joined.lanes = list(dict.fromkeys(joined.warnings)), lane_times(joined.results)
    return joined


def _nothing_to_do(request: Request, observer: Observer) -> Record:
    observer.say(f"no cell differs from {request.selection.changed_since}")
    return Record(lock=Lock.read(request.lock.file) if request.lock.file else Lock.at(now()))


def judge(plan: Plan, jobs: Sequence[Job], store: Store) -> Record:
    """Runs `nightly verdict`: the record of these jobs, from what their runs stored. A silent one has failed."""
    lock, records = plan.lock, store.records
    require_own_records(store, to_write=False)
    guard_private_storage(store, plan.project.config)
    stored = records.runs(lock.date) or NightBundle(lock=lock, runs={})
    # Another run in the same hour has another lock, and its results do not count.
    runs = {name: run for name, run in stored.runs.items() if run.lock.time == lock.time}
    night = records.merged(NightBundle(lock=stored.lock if stored.lock.time == lock.time else lock, runs=runs))
    results = {result.job_id: result for result in night.images if result.finished}
    if silent := [_never_reported(job) for job in jobs if job.id not in results]:
        records.add_run(Record(lock=lock, images=silent))  # so that `status` shows them and `--failed` takes them up
        results |= {result.job_id: result for result in silent}
    night.images, night.running = [results[job.id] for job in jobs], False
    with only_warning("bundle the night's records"):
        records.bundle(lock.date)
    return night


def _never_reported(job: Job) -> Result:
    reason = job.error or "never reported: its job was cancelled, died or did not start"
    result = job.blank_result()
    result.end("failed", reason, Failure(cause="input" if job.error else "builder"))
    result.finished = now()
    return result
