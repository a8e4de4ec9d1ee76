"""Runs `nightly rollback`, which withdraws a cell's newest images and pauses it, and `nightly resume`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nightly.plan.planner import Planner
from nightly.plan.select import choose_cells, project_jobs
from nightly.publish.reconcile import Reconciler
from nightly.publish.restore import announced
from nightly.records import kinds
from nightly.records.history import History
from nightly.records.inputs import built_from
from nightly.records.kinds import Pause, Retag
from nightly.records.loading import load_history, require_image, with_stand_ins
from nightly.records.record import JobId, LastGood, Record, Result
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
    """Refuses whatever makes no sense before it changes anything. It is idempotent."""
    records, history = store.records, load_history(store)
    reconciler = Reconciler(store, planner.project.config)
    pauses = _Rollback(planner, store, history).pauses(_cells(planner, globs), date)
    reconciler.tagger.prepare()

    restored = {good.result.job_id: good for pause in pauses for good in pause.restored}
    marks = {mark for pause in pauses for mark in pause.withdrawn}
    announcement = [good.result.model_copy(update={"tags": good.result.moving_tags}) for good in restored.values()]
    with announced(store, planner.project.config, Retag(lock=records.lock(pauses[0].night), images=announcement)):
        # The pauses come first: from then on they tell a second call what this one meant to do.
        stop.in_parallel(lambda pause: records.write(kinds.PAUSE, kinds.cell_id(pause.cell), pause), pauses)
        stop.in_parallel(records.withdraw, sorted(marks))
    others = _cells_that_promoted(history, marks)
    _reconcile(reconciler, store, pauses, {promotion.to for promotion in history.promotions}, others)

    moves = []
    for left in (good for pause in pauses for good in pause.left):
        removed = [tag for tag in left.result.moving_tags if (left.result.image, tag_of(tag)) in reconciler.removed]
        moves.append(Move(left, restored[left.result.job_id], removed))
    return Outcome(pauses, moves, reconciler.tagger.shortfalls)


def resume(planner: Planner, store: Store, globs: Sequence[str]) -> Outcome:
    """Ends the pauses of these cells. It is idempotent."""
    records, cells = store.records, _cells(planner, globs)
    pauses = [pause for pause in records.read_all(kinds.PAUSE).values() if pause.cell in cells]
    if not pauses:
        raise UsageError(f"no rollback has paused {', '.join(globs)}, so there is nothing to resume")
    reconciler = Reconciler(store, planner.project.config)
    reconciler.tagger.prepare()
    ending = [pause for pause in pauses if not pause.ended]
    if not ending:
        logger.warning(f"{', '.join(globs)} was resumed already")
    for pause in ending:
        stop.in_parallel(records.withdraw, pause.withdrawn)  # in case its rollback was killed
        pause.ended = now()
        records.write(kinds.PAUSE, kinds.cell_id(pause.cell), pause)
    records.refresh()
    current = _reconcile(reconciler, store, pauses).currents()

    restored = {good.result.job_id: good for pause in pauses for good in pause.restored}
    paused = {pause.cell for pause in pauses}
    moves = [Move(restored.get(job_id), good, []) for job_id, good in sorted(current.items()) if job_id.cell in paused]
    return Outcome(ending, moves, reconciler.tagger.shortfalls)


def _cells_that_promoted(history: History, marks: set[str]) -> set[str]:
    """A cell that has moved on is not paused, but one of the withdrawn images may have been promoted in its name."""
    promoted = (result for promotion in history.promotions for result in promotion.images)
    return {result.cell for result in promoted if marks.intersection(history.marks_against(result))}


def _cells(planner: Planner, globs: Sequence[str]) -> set[str]:
    return {cell.name for cell in choose_cells(planner.project.cells, globs, ())}


def _reconcile(
    reconciler: Reconciler,
    store: Store,
    pauses: Sequence[Pause],
    promoted_to: Iterable[str] = (),
    others: Iterable[str] = (),
) -> History:
    since = min(pause.night for pause in pauses)
    dates = [date for date in store.records.dates() if date >= since]
    return reconciler.reconcile({pause.cell for pause in pauses}.union(others), dates=dates, promoted_to=promoted_to)


@dataclass
class _Traces:
    """What some images leave for a rollback to withdraw. Their results would take too much memory."""

    marks: set[str] = field(default_factory=set)
    commits: set[str] = field(default_factory=set)

    def add(self, results: Iterable[Result]) -> "_Traces":
        for result in results:
            self.marks |= result.marks
            self.commits.update(source.commit for source in result.inputs.sources.values())
        return self


class _Rollback:
    """Works out from the records what to withdraw, and where each cell goes. It changes nothing."""

    def __init__(self, planner: Planner, store: Store, history: History) -> None:
        self._planner, self._store, self._history = planner, store, history
        self._current: dict[str, dict[JobId, LastGood]] = defaultdict(dict)  # by cell
        for job_id in project_jobs(planner.project):
            if good := history.current(job_id):
                self._current[job_id.cell][job_id] = good
        self._since: dict[str, _Traces] = defaultdict(_Traces)  # of each cell's images after the night it goes back to

    def pauses(self, cells: Collection[str], date: str | None) -> list[Pause]:
        """A pause for each of these cells, and for each other that shares one of their withdrawn images."""
        history = self._history
        done = {cell for cell in cells if history.paused_at(cell) and date in (None, history.paused_at(cell))}
        marks = set()
        for cell in sorted(done):
            logger.warning(f"{cell} is back at night {history.paused_at(cell)} already; `--night` goes further back")
            marks.update(history.pauses[cell].withdrawn)
        digests = {mark for mark in marks | self._go_back(set(cells) - done, date) if mark.startswith("sha256:")}
        after = with_stand_ins(self._store, history.withdrawing(digests))
        # A cell that the first call paused along with these is finished along with them.
        paused = filter(history.paused_at, history.pauses)
        pauses = {cell: history.pauses[cell] for cell in paused if digests.intersection(history.pauses[cell].withdrawn)}
        for cell, own in sorted(self._current.items()):
            if left := [good for good in own.values() if after.is_withdrawn(good.result)]:
                pauses[cell] = self._pause(cell, left, after, digests)
        return list(pauses.values())

    def _go_back(self, cells: set[str], date: str | None) -> set[str]:
        """Reads back to each cell's night, and gives the marks of what the cells have had since."""
        records, marks = self._store.records, set()
        for cell in sorted(cells):
            if not self._current[cell]:
                raise UsageError(f"{cell} has never had a good image, so there is nothing to roll back")
            self._since[cell].add(good.result for good in self._current[cell].values())
        if date:
            records.lock(date)  # which refuses an unknown night
        nights = map(records.merged, records.runs_back())
        while cells:
            night = next(nights, None)
            if not night:
                raise UsageError(f"{min(cells)} has no earlier good night with other images to go back to")
            for cell in sorted(cells):
                if staying := self._staying_in(night, cell, date):
                    marks |= self._since[cell].marks - staying
                    cells.remove(cell)
        return marks

    def _staying_in(self, night: Record, cell: str, date: str | None) -> set[str]:
        """The cell's images in this night, if it is the one to go back to. Else their traces are noted."""
        results = [result for result in night.images if result.job_id in self._current[cell]]
        if night.lock.date == date or (not date and self._is_night_before(night, results)):
            return self._staying(cell, night, results)
        self._since[cell].add(one for one in night.results if one.cell == cell and one.good and not one.purpose)
        return set()

    def _is_night_before(self, night: Record, results: Sequence[Result]) -> bool:
        """Whether all of a cell's images stand in this night, and not all are today's."""
        if not results or not all(map(self._history.stands, results)):
            return False
        current = self._current[results[0].cell]
        is_later = night.lock.time > max(good.time for good in current.values())
        differs = any(result.digest != current[result.job_id].digest for result in results)
        return len(results) == len(current) and differs and not is_later

    def _staying(self, cell: str, night: Record, results: Sequence[Result]) -> set[str]:
        date, current = night.lock.date, self._current[cell]
        if len(results) < len(current):
            raise UsageError(f"night {date} did not build all of {cell}; choose another night")
        staying = {require_image(self._store, self._history, result, date) for result in results}
        if staying == {good.digest for good in current.values()}:
            raise UsageError(f"{cell} has the images of night {date} already")
        if date > (self._history.paused_at(cell) or date):
            raise UsageError(f"{cell} is paused at an earlier night than {date}; `nightly resume` goes forward")
        return staying

    def _pause(self, cell: str, left: list[LastGood], after: History, digests: set[str]) -> Pause:
        reached = {good.result.job_id: self._restored(good.result.job_id, after) for good in left}
        restored: Mapping[JobId, LastGood] = self._current[cell] | reached
        gone = self._since[cell].add(good.result for good in left)
        kept = _Traces().add(good.result for good in restored.values())
        under = digests.intersection(one.digest for good in left for one in good.result.parents.values())
        earlier = self._history.pauses.get(cell)
        return Pause(
            cell=cell,
            night=max(good.date for good in reached.values()),
            written=now(),
            restored=list(restored.values()),
            left=left,
            withdrawn=sorted((gone.marks - kept.marks) | under),
            commits=sorted(gone.commits - kept.commits),
            refresh_from=earlier.last_withdrawn_refresh() if earlier else "",
        )

    def _restored(self, job_id: JobId, after: History) -> LastGood:
        """The image that a job goes back to, with the moving tags that today's configuration gives it too."""
        good = after.current(job_id)
        if not good:
            raise UsageError(
                f"{job_id.image} in {job_id.cell} would have to go back too, and has no earlier good night"
            )
        restored = good.model_copy(deep=True)
        lock = built_from(good.result, self._store.records.lock(good.date))
        planned = self._planner.plan(lock, only_cell=job_id.cell).jobs[job_id].moving_tags
        references = {self._store.public_reference(job_id.image, tag) for tag in planned}
        restored.result.moving_tags = sorted({*good.result.moving_tags, *references})
        restored.written = now()
        return restored
