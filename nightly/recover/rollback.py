"""Runs `nightly rollback`: withdraws a cell's newest images, and moves their tags back to those before."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nightly.plan.planner import Planner
from nightly.plan.select import choose_cells, project_jobs
from nightly.publish.mirrors import Mirrors
from nightly.publish.rescue import announced, require_image
from nightly.publish.settle import settle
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
    runs = dict(zip(records.dates(), stop.in_parallel(records.runs, records.dates()), strict=True))
    nights = [records.night(date)] if date else [merge(some[0].lock, some) for some in runs.values() if some]
    every_run = [run for some in runs.values() for run in some]
    history = [*passes(every_run), *current.values()]

    digests: set[str | None] = set()
    for cell in sorted(cells):
        own = {job_id: good for job_id, good in current.items() if job_id.cell == cell}
        night = _night_to_restore(store, cell, own, nights, named=bool(date))
        left = [*own.values(), *(good for good in history if good.result.job_id in own and good.time > night.lock.time)]
        digests |= {good.result.digest for good in left} - {r.digest for r in night.images if r.cell == cell}
    digests = _with_what_is_built_on(digests, every_run)
    moves = [
        _move(planner, store, good, history, digests) for good in current.values() if good.result.digest in digests
    ]
    mirrors = Mirrors(project.config.mirrors, store)

    restored = [move.restored.result.updated(tags=move.moved) for move in moves]
    with announced(store, records.lock(moves[0].restored.date), restored):
        stop.in_parallel(records.withdraw, sorted(filter(None, digests)))
        for move in moves:
            _carry_out(store, move)
    settle(store, [move.restored for move in moves])
    for move in moves:
        mirrors.follow(move.restored.result.image, [tag_of(tag) for tag in move.moved])
    _warn_of_promotions(store, digests)
    return moves


def _night_to_restore(
    store: Store, cell: str, current: Mapping[JobId, LastGood], nights: Sequence[Record], named: bool
) -> Record:
    """The named night, or else the newest in which all of the cell's images passed and not all are today's."""
    if not current:
        raise UsageError(f"{cell} has never had a good image, so there is nothing to roll back")
    newest = max(good.time for good in current.values())
    for night in reversed(nights):
        results = [result for job_id in current if (result := night.find(job_id))]
        differs = any(result.digest != current[result.job_id].result.digest for result in results)
        usable = all(result.good and not store.records.is_withdrawn(result.digest) for result in results)
        if named or (len(results) == len(current) and differs and usable and night.lock.time <= newest):
            if len(results) < len(current):
                raise UsageError(f"night {night.lock.date} did not build all of {cell}; choose another night")
            for result in results:
                require_image(store, result, night.lock.date)
            if not differs:
                raise UsageError(f"{cell} has the images of night {night.lock.date} already")
            return night
    raise UsageError(f"{cell} has no earlier good night with other images, so there is nothing to go back to")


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
    left = [g for g in own if g.result.digest not in digests and not store.records.is_withdrawn(g.result.digest)]
    if not left:
        raise UsageError(f"{image} in {cell} would have to go back too, and has no earlier good night")
    restored = max(left, key=lambda good: (good.since, good.written or good.time))
    require_image(store, restored.result, restored.date)
    planned = planner.plan(store.records.night(restored.date).lock).jobs[job_id].moving_tags
    fitting = {*restored.result.moving_tags, *(store.public_reference(image, tag) for tag in planned)}
    had = {tag for good in own if good.result.digest in digests for tag in good.result.moving_tags}
    stray = [tag for tag in sorted(had - fitting) if store.images.digest(image, tag_of(tag)) in digests]
    result = restored.result.updated(moving_tags=sorted(fitting))
    return Move(current, restored.model_copy(update={"result": result, "written": now()}), sorted(fitting), stray)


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
    retags = store.records.read_all(kinds.RETAG).values()
    promoted = {tag: r.image for retag in retags for r in retag.images if r.digest in digests for tag in r.tags}
    for tag, image in promoted.items():
        if store.images.digest(image, tag_of(tag)) in digests:
            logger.warning(f"{tag} still names a withdrawn image; `nightly promote` moves it")
