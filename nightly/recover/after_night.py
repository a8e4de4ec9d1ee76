"""What a run does about its failures once its jobs have ended: first the holds, then the culprits."""

import contextlib
from collections import defaultdict
from dataclasses import replace

from nightly.night.choosing import Work
from nightly.night.observer import Observer
from nightly.night.request import Options, Request
from nightly.night.workspace import Workspace
from nightly.records.record import Record
from nightly.recover.context import Budget, Context
from nightly.recover.culprits import Culprits
from nightly.recover.history import lock_behind
from nightly.recover.holds import Holding
from nightly.recover.tonight import Tonight
from nightly.support import stop
from nightly.support.log import collecting_warnings, logger, only_warning


def after_night(space: Workspace, request: Request, observer: Observer, work: Work, record: Record) -> Record:
    """Recovers a run of `nightly build`. This is what `run_night` takes as `recover`."""
    return recover(Context(space.store, space.state, space.planner, observer), request, work, record)


def recover(context: Context, request: Request, work: Work, record: Record) -> Record:
    """Holds and bisects as the configuration says, and gives the run's record as it then stands."""
    settings, records = work.plan.project.config.recover, context.store.records
    may_recover = _may_recover(request, context.store.scope)
    failing = may_recover and (settings.hold or settings.bisect) and not all(result.good for result in record.images)
    if not (failing or any(result.held for result in record.images)):
        return record
    budget = Budget(records, record.lock.date, settings.builds)
    with collecting_warnings() as warnings, contextlib.suppress(stop.Interrupted):
        tonight = Tonight(records, work, record, warnings)
        with only_warning("finish the holds"):
            _run_those_ahead(context, tonight, request.options)
            if may_recover and settings.hold:
                Holding(context, tonight, replace(request.options, check_reproducible=False), budget).mend()
        _warn_of_holds(tonight)
        with only_warning("look for the culprits"):
            tonight.save()  # a bisection takes hours
            culprits = Culprits(context, tonight)
            # The cells' own jobs wait for `--shared only`, so it leaves the bisection to them.
            if may_recover and settings.bisect and request.selection.shared != "only":
                culprits.bisect(budget.less(_kept_for_other_jobs(tonight, request, settings.builds)))
            culprits.name()
            tonight.save()
    return tonight.record()


def _may_recover(request: Request, scope: str) -> bool:
    """Whether the run is after the heads. One that asks for certain commits gets those, or their failure."""
    replay = request.lock.night and not request.selection.failed
    return not (scope or request.lock.refs or replay or request.options.force)


def _kept_for_other_jobs(tonight: Tonight, request: Request, builds: int) -> int:
    """How many builds a bisection leaves for the holds of cells whose own jobs have not ended yet."""
    if not request.selection.shared:
        return 0
    ended = {result.job_id for result in tonight.whole_night().images if result.finished}
    waiting = {job_id.cell for job_id in tonight.work.plan.jobs.keys() - ended} - tonight.cells
    return min(len(waiting), builds // 2)


def _run_those_ahead(context: Context, tonight: Tonight, options: Options) -> None:
    """Repeats the images that passed before their cell's hold was made, from the inputs that they had."""
    work = tonight.work
    if not work.supporting:
        return
    night, runs = tonight.whole_night(), context.store.records.runs(tonight.lock.date)
    for job in (job for job in work.jobs if job.id in work.supporting):
        if (result := night.find(job.id)) and (view := lock_behind(result, runs)):
            plan = context.planner.plan(tonight.lock.with_cell(job.cell.name, view))
            jobs = plan.with_needs({job.id})
            build = jobs[-1].build if job.build and job.build.key in work.forced else None
            others = frozenset(other.id for other in jobs[:-1])
            forced = frozenset([build.key] if build else [])
            again = Work(replace(plan, lock=tonight.lock), jobs, forced, amends=True, supporting=others)
            tonight.take(context.run(again, options), [job.id])
            stop.check()


def _warn_of_holds(tonight: Tonight) -> None:
    cells: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for result in (result for result in tonight.results.values() if result.good):
        for name, hold in result.held.items():
            commit, head = (text.removeprefix("sha256:")[:7] for text in (hold.commit, hold.head))
            what = f"{name} is held at {commit} since night {hold.since}"
            cells[what, f"at {head} {hold.reason}"][result.cell] = None
    for (what, why), names in cells.items():
        logger.warning(f"{what} in {', '.join(names)}, because {why}")
