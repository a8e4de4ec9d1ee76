"""Makes a night's lock, or completes a given one, and plans from it."""

from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime, timedelta

from nightly.config.lock import Lock
from nightly.config.model import Source
from nightly.config.values import git_ref
from nightly.night.request import LockChoice
from nightly.night.workspace import Workspace
from nightly.plan.model import Plan
from nightly.resolve.bases import with_bases, with_engine_bases
from nightly.resolve.lock import differences_from_configuration, followers, with_ref, with_sources
from nightly.store.record import now
from nightly.support.errors import UsageError, unknown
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
    cell_refs = space.project.cell_refs(lock)
    lock = with_sources(lock, sources, refs, cell_refs)
    for warning in (*lock.warnings, *differences_from_configuration(lock, sources, cell_refs)):
        space.warn(warning)
    if lock.time > now() + timedelta(days=1):
        what = f"--date {choice.date}" if choice.date else f"the lock's time, {lock.time:%Y-%m-%d %H:%M} UTC,"
        space.warn(f"{what} is in the future, and will count as the newest night until then")
    lock.vars = space.project.top_level_vars(lock)
    return lock


def with_refs(space: Workspace, lock: Lock, refs: Sequence[str], cells: Collection[str] | None) -> Lock:
    """A night's lock in which these cells, or all, take the sources that `--ref` names, with their pins following."""
    sources = space.project.config.sources
    wanted = _refs(refs, sources)
    # A pinned source comes after the one that pins it, or the pin would undo its --ref.
    for name in sorted(wanted, key=lambda name: -len(followers(sources, name))):
        lock = with_ref(lock, sources, name, wanted[name], cells)
    return lock


def plan_from(space: Workspace, lock: Lock, engine_bases: bool = False) -> Plan:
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
            space.warn(f"no registry gave {base}, so the engine's own is used")
    return space.planner.plan(lock)


def write_lock(lock: Lock, choice: LockChoice) -> None:
    """Writes the lock to the file that -o names, if any."""
    if choice.output:
        written = lock if choice.output_bases else lock.model_copy(update={"bases": {}})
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
