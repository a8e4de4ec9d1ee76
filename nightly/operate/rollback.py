"""Runs `nightly rollback`, which withdraws a cell's newest images and pauses it, and `nightly resume`."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nightly.plan.planner import Planner
from nightly.plan.select import choose_cells, project_jobs
from nightly.publish.reconcile import Reconciler
from nightly.publish.restore import announced
from nightly.records import kinds
from nightly.records.kinds import Forced, Pause, Retag
from nightly.records.record import JobId, LastGood, Record, all_results, merge, newest
from nightly.records.records import passes
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import UsageError, logger
from nightly.support.reference import tag_of


class Move(NamedTuple):
    """One job's moving tags going from one image to another. Each tag is a whole reference."""

    left: LastGood | None
    reached: LastGood
    removed: list[str]  # moving tags that no image is left for, such as a newer version's


class Outcome(NamedTuple):
    """What a rollback or a resume did."""

    pauses: list[Pause]
    moves: list[Move]
    shortfalls: list[str]  # the tags and registries that could not follow


def roll_back(planner: Planner, store: Store, globs: Sequence[str], date: str | None) -> Outcome:
    """Refuses whatever makes no sense before it changes anything. Said again, it only finishes the work."""
    records = store.records
    reconciler = Reconciler(store, planner.project.config)
    pauses = _Rollback(planner, store).pauses(_cells(planner, globs), date)
    reconciler.prepare()

    restored = [good for pause in pauses for good in pause.restored]
    retag = Retag(lock=records.lock(pauses[0].night))
    for good in restored:
        retag.images.append(good.result.model_copy())
        retag.images[-1].tags = good.result.moving_tags
    with announced(store, planner.project.config, retag):
        # The pauses come first: from then on they tell a second call what this one meant to do.
        stop.in_parallel(records.save_pause, pauses)
        for pause in pauses:
            _withdraw(store, pause)
    reconciler.reconcile({pause.cell for pause in pauses}, registries=None)

    moves = []
    for left in (good for pause in pauses for good in pause.left):
        reached = next(good for good in restored if good.result.job_id == left.result.job_id)
        removed = [tag for tag in left.result.moving_tags if (left.result.image, tag_of(tag)) in reconciler.removed]
        moves.append(Move(left, reached, removed))
    return Outcome(pauses, moves, reconciler.shortfalls)


def resume(planner: Planner, store: Store, globs: Sequence[str]) -> Outcome:
    """Ends the pauses of these cells. Said again, it only finishes the work."""
    records, cells = store.records, _cells(planner, globs)
    pauses = [pause for pause in records.read_all(kinds.PAUSE).values() if pause.cell in cells]
    if not pauses:
        raise UsageError(f"no rollback has paused {', '.join(globs)}, so there is nothing to resume")
    reconciler = Reconciler(store, planner.project.config)
    reconciler.prepare()
    ending = [pause for pause in pauses if not pause.ended]
    if not ending:
        logger.warning(f"{', '.join(globs)} was resumed already")
    for pause in ending:
        stop.in_parallel(records.withdraw, pause.withdrawn)  # in case its rollback was killed
        pause.ended = now()
        records.save_pause(pause)
    records.refresh()
    paused_cells = {pause.cell for pause in pauses}
    reconciler.reconcile(paused_cells)

    restored = {good.result.job_id: good for pause in pauses for good in pause.restored}
    reached = [good for good in records.all_last_good() if good.result.cell in paused_cells]
    moves = [Move(restored.get(good.result.job_id), good, removed=[]) for good in reached]
    return Outcome(ending, moves, reconciler.shortfalls)


def _cells(planner: Planner, globs: Sequence[str]) -> set[str]:
    return {cell.name for cell in choose_cells(planner.project.cells, globs, ())}


def _withdraw(store: Store, pause: Pause) -> None:
    """Marks the images, and undoes what a forced build among them did to later builds."""
    records = store.records
    stop.in_parallel(records.withdraw, pause.withdrawn)
    for good in pause.restored:
        result, digest = good.result, good.result.digest or ""
        forced = records.forced(result.job_id)
        if forced and records.is_withdrawn(forced.digest):
            earlier = Forced(cache_bust=result.cache_bust, date="", digest=digest, written=now())
            records.write(kinds.FORCED, kinds.job_id(result.job_id), earlier)
        if result.own_tag and records.is_withdrawn(store.images.digest(result.image, result.own_tag)):
            store.images.tag(result.image, digest, result.own_tag)


class _Rollback:
    """Works out from the records what to withdraw, and where each cell goes. It changes nothing."""

    def __init__(self, planner: Planner, store: Store) -> None:
        self._planner, self._store, self._records = planner, store, store.records
        self._paused = self._records.pauses()
        published = [*self._records.all_last_good(), *(g for pause in self._paused.values() for g in pause.restored)]
        configured = set(project_jobs(planner.project))
        self._current = {good.result.job_id: good for good in published if good.result.job_id in configured}
        self._nights = [runs for runs in stop.in_parallel(self._records.runs, self._records.dates()) if runs]
        self._runs = [run for runs in self._nights for run in runs]
        self._history = [*passes(self._runs), *self._current.values()]

    def pauses(self, cells: Collection[str], date: str | None) -> list[Pause]:
        """A pause for each of these cells, and for each other that shares one of their withdrawn images."""
        digests: set[str | None] = set()
        repeated = {}
        for cell in sorted(cells):
            pause = self._paused.get(cell)
            if pause and date in (None, pause.night):
                logger.warning(f"{cell} is back at night {pause.night} already; `--night` goes further back")
                repeated[cell] = pause
                digests.update(pause.withdrawn)
            else:
                digests |= self._published_since(cell, date)
        digests = _with_what_is_built_on(digests, self._runs)
        affected = {job_id.cell for job_id, good in self._current.items() if good.result.digest in digests}
        # A cell that the first call paused along with these is finished along with them.
        repeated |= {cell: pause for cell, pause in self._paused.items() if set(pause.withdrawn) & digests}
        pauses = repeated | {cell: self._pause(cell, digests) for cell in sorted(affected)}
        return list(pauses.values())

    def _of_cell(self, cell: str) -> dict[JobId, LastGood]:
        return {job_id: good for job_id, good in self._current.items() if job_id.cell == cell}

    def _published_since(self, cell: str, date: str | None) -> set[str | None]:
        """The images that the cell has had since the night that it goes back to."""
        own = self._of_cell(cell)
        if not own:
            raise UsageError(f"{cell} has never had a good image, so there is nothing to roll back")
        night = self._records.night(date) if date else self._night_before(cell, own)
        results = [result for result in night.images if result.job_id in own]
        if len(results) < len(own):
            raise UsageError(f"night {night.lock.date} did not build all of {cell}; choose another night")
        staying = {self._store.require_image(result, night.lock.date) for result in results}
        if staying == {good.result.digest for good in own.values()}:
            raise UsageError(f"{cell} has the images of night {night.lock.date} already")
        if cell in self._paused and night.lock.date > self._paused[cell].night:
            raise UsageError(f"{cell} is paused at an earlier night than {date}; `nightly resume` goes forward")
        since = [good for good in self._history if good.result.job_id in own and good.time > night.lock.time]
        return {good.result.digest for good in (*own.values(), *since)} - staying

    def _night_before(self, cell: str, current: Mapping[JobId, LastGood]) -> Record:
        """The newest night in which all of the cell's images passed, and not all are today's."""
        latest = max(good.time for good in current.values())
        for runs in reversed(self._nights):
            night = merge(runs[0].lock, runs)
            results = [result for result in night.images if result.job_id in current]
            usable = list(filter(self._records.stands, results))
            differs = any(result.digest != current[result.job_id].result.digest for result in results)
            if len(usable) == len(current) and differs and night.lock.time <= latest:
                return night
        raise UsageError(f"{cell} has no earlier good night with other images, so there is nothing to go back to")

    def _pause(self, cell: str, digests: Collection[str | None]) -> Pause:
        own = self._of_cell(cell).values()
        left = [good for good in own if good.result.digest in digests]
        reached = [self._before(good, digests) for good in left]
        restored = [*reached, *(good for good in own if good not in left)]

        gone = [result for result in all_results(self._runs) if result.digest in digests]
        gone += [good.result for good in left]
        # A build is withdrawn with its image, or after a prune the same commits would be built and published again.
        builds = {result.own_tag for result in gone} - {good.result.own_tag for good in restored}
        commits = {source.commit for result in gone for source in result.inputs.sources.values()}
        commits -= {source.commit for good in restored for source in good.result.inputs.sources.values()}
        return Pause(
            cell=cell,
            night=max(good.date for good in reached),
            written=now(),
            restored=restored,
            left=left,
            withdrawn=sorted(filter(None, {*digests, *builds})),
            commits=sorted(commits),
        )

    def _before(self, current: LastGood, digests: Collection[str | None]) -> LastGood:
        """The image that a job goes back to."""
        cell, image = job_id = current.result.job_id
        earlier = []
        for good in self._history:
            is_left = good.result.digest not in digests and self._records.stands(good.result)
            if good.result.job_id == job_id and is_left and good.time <= current.time:
                earlier.append(good)
        if not earlier:
            raise UsageError(f"{image} in {cell} would have to go back too, and has no earlier good night")
        restored = newest(earlier).model_copy(deep=True)
        self._store.require_image(restored.result, restored.date)

        # It gets the moving tags that it had, and those that today's configuration gives to its commits.
        planned = self._planner.plan(self._records.night(restored.date).lock).jobs[job_id].moving_tags
        references = {self._store.public_reference(image, tag) for tag in planned}
        restored.result.moving_tags = sorted({*restored.result.moving_tags, *references})
        restored.written = now()
        return restored


def _with_what_is_built_on(digests: Collection[str | None], runs: Sequence[Record]) -> set[str | None]:
    found = set(digests)
    for run in runs:
        results = {result.job_id: result for result in run.images}
        for result in run.images:  # each comes after those that it needs
            parents = (results.get(JobId(result.cell, image)) for image in result.inputs.needs)
            if result.digest and any(parent and parent.digest in found for parent in parents):
                found.add(result.digest)
    return found
