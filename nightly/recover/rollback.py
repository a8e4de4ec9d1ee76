"""Runs `nightly rollback`: withdraws a cell's newest images, and moves their tags back to those before."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nightly.plan.planner import Planner
from nightly.plan.select import choose_cells, project_jobs
from nightly.publish.mirrors import Mirrors
from nightly.publish.reconcile import announced, recency, reconcile_tags, require_image
from nightly.records import kinds
from nightly.records.record import JobId, LastGood, Record, merge
from nightly.records.records import passes
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import UsageError
from nightly.support.log import logger, only_warning
from nightly.support.reference import tag_of


@dataclass(frozen=True)
class Move:
    """One job's way back. Each tag is a whole reference."""

    withdrawn: LastGood
    restored: LastGood
    moved: list[str]
    removed: list[str]  # moving tags that the restored image never had, such as a newer version's


def roll_back(planner: Planner, store: Store, globs: Sequence[str], date: str | None) -> list[Move]:
    """Refuses whatever makes no sense before it changes anything. After a kill, the same call finishes the work."""
    project, records = planner.project, store.records
    cells = {cell.name for cell in choose_cells(project.cells, globs, ())}
    configured = set(project_jobs(project))
    current = {good.result.job_id: good for good in records.all_last_good() if good.result.job_id in configured}
    runs_by_night = [runs for runs in stop.in_parallel(records.runs, records.dates()) if runs]
    nights = [records.night(date)] if date else [merge(runs[0].lock, runs) for runs in runs_by_night]
    every_run = [run for runs in runs_by_night for run in runs]
    history = [*passes(every_run), *current.values()]

    # What a cell has published since the night that it goes back to is withdrawn, in every cell that shares it.
    digests: set[str | None] = set()
    for cell in sorted(cells):
        own = {job_id: good for job_id, good in current.items() if job_id.cell == cell}
        if not own:
            raise UsageError(f"{cell} has never had a good image, so there is nothing to roll back")
        night = nights[0] if date else _night_before(store, cell, own, nights)
        _require_restorable(store, cell, own, night)
        since = [good for good in history if good.result.job_id in own and good.time > night.lock.time]
        staying = {result.digest for result in night.images if result.cell == cell}
        digests |= {good.result.digest for good in (*own.values(), *since)} - staying
    digests = _with_what_is_built_on(digests, every_run)
    affected = [good for good in current.values() if good.result.digest in digests]
    moves = [_move(planner, store, good, history, digests) for good in affected]
    mirrors = Mirrors(project.config.mirrors, store)

    with announced(store, records.lock(moves[0].restored.date), [(move.restored.result, move.moved) for move in moves]):
        stop.in_parallel(records.withdraw, sorted(filter(None, digests)))
        for move in moves:
            _carry_out(store, move)
    reconcile_tags(store, [move.restored for move in moves])
    for move in moves:
        mirrors.follow(move.restored.result.image, [tag_of(tag) for tag in move.moved])
    _warn_of_promotions(store, digests)
    return moves


def _night_before(store: Store, cell: str, current: Mapping[JobId, LastGood], nights: Sequence[Record]) -> Record:
    """The newest night in which all of the cell's images passed, and not all are today's."""
    newest = max(good.time for good in current.values())
    for night in reversed(nights):
        results = [result for result in night.images if result.job_id in current]
        usable = [result for result in results if result.good and not store.records.is_withdrawn(result.digest)]
        differs = any(result.digest != current[result.job_id].result.digest for result in results)
        if len(usable) == len(current) and differs and night.lock.time <= newest:
            return night
    raise UsageError(f"{cell} has no earlier good night with other images, so there is nothing to go back to")


def _require_restorable(store: Store, cell: str, current: Mapping[JobId, LastGood], night: Record) -> None:
    results = [result for result in night.images if result.job_id in current]
    if len(results) < len(current):
        raise UsageError(f"night {night.lock.date} did not build all of {cell}; choose another night")
    digests = {require_image(store, result, night.lock.date) for result in results}
    if digests == {good.result.digest for good in current.values()}:
        raise UsageError(f"{cell} has the images of night {night.lock.date} already")


def _with_what_is_built_on(digests: Collection[str | None], runs: Sequence[Record]) -> set[str | None]:
    found = set(digests)
    for run in runs:
        results = {result.job_id: result for result in run.images}
        for result in run.images:  # each comes after those that it needs
            parents = (results.get(JobId(result.cell, image)) for image in result.inputs.needs)
            if result.digest and any(parent and parent.digest in found for parent in parents):
                found.add(result.digest)
    return found


def _move(
    planner: Planner, store: Store, current: LastGood, history: Sequence[LastGood], digests: Collection[str | None]
) -> Move:
    cell, image = job_id = current.result.job_id
    own = [good for good in history if good.result.job_id == job_id]
    left = [good for good in own if good.result.digest not in digests]
    left = [good for good in left if not store.records.is_withdrawn(good.result.digest)]
    if not left:
        raise UsageError(f"{image} in {cell} would have to go back too, and has no earlier good night")
    restored = max(left, key=recency).model_copy(deep=True)
    require_image(store, restored.result, restored.date)

    # It gets the moving tags that it had, and those that today's configuration gives to its commits.
    planned = planner.plan(store.records.night(restored.date).lock).jobs[job_id].moving_tags
    moving = sorted({*restored.result.moving_tags, *(store.public_reference(image, tag) for tag in planned)})
    restored.result.moving_tags, restored.written = moving, now()
    had = {tag for good in own if good.result.digest in digests for tag in good.result.moving_tags}
    stray = [tag for tag in sorted(had - set(moving)) if store.images.digest(image, tag_of(tag)) in digests]
    return Move(current, restored, moving, stray)


def _carry_out(store: Store, move: Move) -> None:
    """The note comes last: as long as it names the withdrawn image, another call finds the same way back."""
    result = move.restored.result
    for tag in move.moved:
        store.images.tag(result.image, result.digest or "", tag_of(tag))
    for tag in move.removed:
        with only_warning(f"remove {tag}, which still names a withdrawn image"):
            store.images.untag(result.image, tag_of(tag))
    store.records.save_last_good(move.restored)


def _warn_of_promotions(store: Store, digests: Collection[str | None]) -> None:
    promoted: dict[str, str] = {}
    for retag in store.records.read_all(kinds.RETAG).values():
        for result in retag.images:
            if result.digest in digests:
                promoted |= dict.fromkeys(result.tags, result.image)
    for tag, image in promoted.items():
        if store.images.digest(image, tag_of(tag)) in digests:
            logger.warning(f"{tag} still names a withdrawn image; `nightly promote` moves it")
