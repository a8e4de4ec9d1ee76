"""What a run does about its failures once its jobs have ended: first the holds, then the culprits."""

import contextlib
from collections import defaultdict
from dataclasses import replace

from nightly.night.choosing import Work
from nightly.night.context import Context, CurrentRun
from nightly.night.culprits import bisect_open_cases, name_culprits
from nightly.night.holds import Holds
from nightly.night.request import Observer, Options, Request
from nightly.night.symptoms import lock_behind
from nightly.night.trials import Budget
from nightly.night.workspace import Workspace
from nightly.records.record import Record
from nightly.support import stop
from nightly.support.errors import collecting_warnings, logger, only_warning

_TO_SEARCH = 12  # builds for each builder, since a wider search makes more


def after_night(space: Workspace, request: Request, observer: Observer, work: Work, record: Record) -> Record:
    """Recovers a run of `nightly build`. This is what `run_night` takes as `recover`."""
    return recover(Context(space.store, space.state, space.planner, observer), request, work, record)


def recover(context: Context, request: Request, work: Work, record: Record) -> Record:
    """Holds and bisects as the configuration says, and gives the run's record as it then stands."""
    settings = work.plan.project.config.recover
    # A run that asks for certain commits gets those, or their failure.
    is_replay = request.lock.night and not request.selection.failed
    may_recover = not (context.store.scope or request.lock.refs or is_replay or request.options.force)
    has_failures = not all(result.ended_well for result in record.images)
    has_work = may_recover and (settings.hold or settings.bisect) and has_failures
    if not (has_work or any(result.held for result in record.images)):
        return record

    # A hold may have to build every image once more.
    searching = _TO_SEARCH * (len(work.plan.project.config.build.builders) or 1)
    builds = settings.builds or len({job.build.key for job in work.plan.jobs.values() if job.build}) + searching
    budget = Budget(context.store.records, record.lock.date, builds)
    with collecting_warnings() as warnings, contextlib.suppress(stop.Interrupted):
        run = CurrentRun(context, work, record, warnings)
        with only_warning("finish the holds"):
            _repeat_images_ahead(run, request.options)
            if may_recover and settings.hold:
                Holds(run, replace(request.options, check_reproducible=False), budget).mend()
        _warn_of_holds(run)
        with only_warning("look for the culprits"):
            run.save()  # a bisection takes hours
            # The cells' own jobs wait for `--shared only`, so it leaves the bisection to them.
            if may_recover and settings.bisect and request.selection.shared != "only":
                reserved = min(_unfinished_cells(run), builds // 2) if request.selection.shared else 0
                bisect_open_cases(run, replace(budget, limit=builds - reserved))
            name_culprits(run)
            run.save()
    return run.record()


def _unfinished_cells(run: CurrentRun) -> int:
    """How many cells are still running elsewhere. Each may need a build for a hold."""
    finished = {result.job_id for result in run.whole_night().images if result.finished}
    return len({job_id.cell for job_id in run.work.plan.jobs.keys() - finished} - run.cells)


def _repeat_images_ahead(run: CurrentRun, options: Options) -> None:
    """Repeats the images that passed before their cell's hold was made, from the inputs that they had."""
    ahead = [job for job in run.work.jobs if job.id in run.work.supporting]
    if not ahead:
        return
    night, runs = run.whole_night(), run.records.runs(run.lock.date)
    for job in ahead:
        result = night.find(job.id)
        view = lock_behind(result, runs) if result else None
        if not view:
            continue
        plan = run.context.planner.plan(run.lock.with_cell(job.cell.name, view))
        *needs, again = plan.with_needs({job.id})
        forced = [again.build.key] if again.build and job.build and job.build.key in run.work.forced else []
        supporting = frozenset(need.id for need in needs)
        work = Work(
            replace(plan, lock=run.lock), [*needs, again], frozenset(forced), amends=True, supporting=supporting
        )
        run.run_more(work, options)
        stop.check()


def _warn_of_holds(run: CurrentRun) -> None:
    """Gives one warning for all the cells that have the same hold."""
    cells: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in run.results.values():
        if not result.good:
            continue
        for name, hold in result.held.items():
            what = f"{name} is held at {hold.label(hold.commit)} since night {hold.since}"
            why = f"at {hold.label(hold.head)} {hold.reason}"
            cells[what, why].append(result.cell)
    for (what, why), names in cells.items():
        logger.warning(f"{what} in {', '.join(dict.fromkeys(names))}, because {why}")
