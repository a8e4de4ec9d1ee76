"""Makes a night's lock, or completes a given one, and plans from it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from nightly.config.lock import Lock
from nightly.config.model import Source
from nightly.config.values import git_ref
from nightly.night import choosing
from nightly.night.request import LockChoice, Request
from nightly.night.workspace import Workspace
from nightly.plan.model import Plan
from nightly.records.record import JobId, Record
from nightly.records.records import read_latest_results
from nightly.resolve.bases import with_bases, with_engine_bases
from nightly.resolve.lock import (
    differences_from_configuration,
    followers,
    with_ref,
    with_sources,
)
from nightly.support.clock import now
from nightly.support.errors import UsageError, logger, unknown
from nightly.support.files import write_atomic


def resolve_lock(space: Workspace, choice: LockChoice) -> Lock:
    """Runs `nightly resolve`. What did resolve is written in any case, for the images that do not use the rest."""
    if choice.output_bases:
        space.planner.offline()
    lock = lock_sources(space, choice, None)
    if choice.output_bases:
        lock = plan_from(space, lock).lock
    write_lock(lock, choice)
    return lock


def lock_sources(space: Workspace, choice: LockChoice, given: Lock | None) -> Lock:
    """A lock with every source: those of the given lock as they are, and the others resolved now."""
    if given and (choice.refs or choice.date):
        raise UsageError("--ref and --date make a new lock, so they do not go with --lock, --night or --failed")
    sources = space.project.config.sources
    refs = _refs(choice.refs or (), sources)
    lock = space.project.with_env(given or Lock.at(_time(choice.date)))
    cell_sources = space.project.cell_sources(lock)
    lock = with_sources(lock, sources, refs, cell_sources, space.state.sources)
    lock.scope = lock.scope or choice.trial
    for warning in (*lock.warnings, *differences_from_configuration(lock, sources, cell_sources)):
        logger.warning(warning)
    if lock.time > now() + timedelta(days=1):
        what = f"--date {choice.date}" if choice.date else f"the lock's time, {lock.time:%Y-%m-%d %H:%M} UTC,"
        logger.warning(f"{what} is in the future, and will count as the newest night until then")
    lock.vars = space.project.top_level_vars(lock)
    return lock


def with_refs(space: Workspace, lock: Lock, refs: Sequence[str], cells: Collection[str]) -> Lock:
    """A night's lock in which these cells take the sources that `--ref` names, with their pins following."""
    sources = space.project.config.sources
    wanted = _refs(refs, sources)
    # A pinned source comes after the one that pins it, or the pin would undo its --ref.
    for name in sorted(wanted, key=lambda name: -len(followers(sources, name))):
        lock = with_ref(lock, sources, name, wanted[name], cells)
    return lock


def plan_from(space: Workspace, lock: Lock, *, engine_bases: bool = False) -> Plan:
    """Plans from a lock. Only a plan tells which bases there are, so if the lock lacks some it takes a second.

    With `engine_bases`, a base that no registry has may be one that only the engine has.
    """
    plan = space.planner.plan(lock)
    if plan.base_references <= lock.bases.keys():
        return plan
    lock = with_bases(lock, plan.base_references)
    if engine_bases:
        from_registries = set(lock.bases)
        lock = with_engine_bases(lock, plan.base_references)
        for base in lock.bases.keys() - from_registries:
            logger.warning(f"no registry gave {base}, so the engine's own is used")
    return space.planner.plan(lock)


def write_lock(lock: Lock, choice: LockChoice) -> None:
    """Writes the lock to the file that -o names, if any."""
    if choice.output:
        written = lock.model_copy()
        if not choice.output_bases:
            written.bases = {}
        write_atomic(choice.output, written.model_dump_json(indent=2) + "\n")


def _refs(texts: Sequence[str], sources: Mapping[str, Source]) -> dict[str, str]:
    refs = {}
    for name, _, ref in (text.partition("=") for text in texts):
        if name not in sources or not ref:
            why = "" if name in sources else ": " + unknown("source", name, sources)
            raise UsageError(f"--ref takes SOURCE=REF{why}")
        try:
            refs[name] = git_ref(ref) if sources[name].git else ref
        except ValueError as error:
            raise UsageError(f"--ref: {error}") from None
    return refs


def _time(text: str | None) -> datetime:
    try:
        time = datetime.fromisoformat(text) if text else now()
        if not 2000 <= time.year <= 2099:
            raise ValueError
    except ValueError:
        raise UsageError(
            f"--date takes a time such as 2026-12-25T05:00Z, not {text!r}; --night replays a night"
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


@dataclass(frozen=True)
class NightToRun:
    """A new night, or a recorded one that is taken up again."""

    choice: LockChoice
    lock: Lock | None = None  # None for a new night
    only: Collection[JobId] | None = None  # None for all that the selection leaves


def nights_to_run(space: Workspace, request: Request, cells: set[str]) -> list[NightToRun]:
    """The nights to run, oldest first."""
    choice, failed = request.lock, request.selection.failed
    given = Lock.read(choice.file) if choice.file else None
    if not (choice.night or failed):
        return [NightToRun(choice, given)]
    if date := given.date if given else choice.night:
        night = space.recorded_night(date)
        starts = [NightToRun(choice, given or night.lock, _unfinished(night) if failed else None)]
    else:
        starts = _unfinished_nights(space, request, cells)
    if choice.refs and not given:
        if len(starts) > 1:
            dates = ", ".join(start.lock.date for start in starts if start.lock)
            raise UsageError(f"the failures belong to the nights {dates}, and --ref repairs one; name it with --night")
        return [_repaired(space, starts[0], cells)]
    return starts


def _unfinished(night: Record) -> set[JobId]:
    return {result.job_id for result in night.images if not result.ended_well}


def _unfinished_nights(space: Workspace, request: Request, cells: set[str]) -> list[NightToRun]:
    """Each job's newest result counts, and one that did not pass is finished with the lock of its own night."""
    chosen = {job.id for job in choosing.jobs_of(space.planner.offline(), cells, request.selection.images)}
    locks: dict[str, Lock] = {}
    jobs: dict[str, set[JobId]] = {}
    for job_id, (night, result) in read_latest_results(space.records_of(None), chosen).items():
        if not result.ended_well:
            locks[night.lock.date] = night.lock
            jobs.setdefault(night.lock.date, set()).add(job_id)
    starts = [NightToRun(request.lock, locks[date], jobs[date]) for date in sorted(locks)]
    return starts or [NightToRun(request.lock, space.recorded_night(None).lock, ())]


def _repaired(space: Workspace, start: NightToRun, cells: set[str]) -> NightToRun:
    """The night with the sources that --ref names changed in the chosen cells."""
    if start.only is not None:
        cells = cells & {job_id.cell for job_id in start.only}
    lock = with_refs(space, start.lock, start.choice.refs or (), cells) if start.lock else None
    return NightToRun(replace(start.choice, refs=None), lock, start.only)
