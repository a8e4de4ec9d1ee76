"""What every part of recovery works with: the project, a way to move its inputs between locks, and the run."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nightly.config.lock import Hold, Lock, LockedSource
from nightly.config.model import Source
from nightly.night.choosing import Work
from nightly.night.engine import MakeEngine, docker_engine
from nightly.night.request import Observer, Options
from nightly.night.stages import run_jobs
from nightly.night.symptoms import PastResult, lock_behind
from nightly.plan.model import Job
from nightly.plan.planner import Planner
from nightly.records.record import JobId, Record, Result, lane_times
from nightly.records.store import Store
from nightly.resolve import upstream
from nightly.resolve.lock import followers, with_commit
from nightly.support.clock import now
from nightly.support.state import State


@dataclass(frozen=True)
class Context:
    """A project's store and planner, with the engine and the sources' histories, which a test can replace."""

    store: Store
    state: State
    planner: Planner
    observer: Observer
    make_engine: MakeEngine = docker_engine
    with_commit: Callable[[Lock, Mapping[str, Source], str, str | LockedSource], Lock] = with_commit
    commits_between: Callable[[str, str, str], list[upstream.Commit]] = upstream.commits_between

    @functools.cached_property
    def mover(self) -> "Mover":
        """What moves this project's sources and bases between locks."""
        return Mover(self)


def with_holds(view: Lock, held: dict[str, Hold]) -> Lock:
    """A copy of a cell's lock that notes these holds and no others."""
    changed = view.model_copy()
    changed.held = held
    return changed


class Mover:
    """Moves the inputs of one cell's lock. An input is a base, or a source together with those that it pins."""

    def __init__(self, context: Context) -> None:
        self.sources = context.planner.project.config.sources
        self._with_commit = context.with_commit
        self._fetched: dict[str, Lock] = {}  # so that many cells ask an upstream once

    def with_pins(self, name: str) -> list[str]:
        """An input's name, and then those of the sources that it pins."""
        return [name, *followers(self.sources, name)] if name in self.sources else [name]

    def leaders(self, names: Iterable[str]) -> list[str]:
        """These inputs, less those that one of the others pins."""
        names = list(names)
        pinned = {follower for name in names for follower in self.with_pins(name)[1:]}
        return [name for name in names if name not in pinned]

    def moved(self, old: Lock, new: Lock, jobs: Sequence[Job]) -> list[str]:
        """The inputs of these jobs that differ between two locks."""
        used: set[str] = set()
        for job in jobs:
            if job.build:
                used.update(job.build.inputs.sources, job.build.bases.values())
        changed = [name for name in (*self.sources, *new.bases) if old.position(name) not in (None, new.position(name))]
        used_and_changed = used.intersection(changed)
        return [name for name in self.leaders(changed) if used_and_changed.intersection(self.with_pins(name))]

    def move(self, start: Lock, end: Lock, inputs: Iterable[str]) -> Lock:
        """The lock `start` with these inputs as they are in `end`."""
        names = {moved for name in inputs for moved in self.with_pins(name)}
        lock = start.model_copy()
        lock.sources = start.sources | {name: source for name, source in end.sources.items() if name in names}
        lock.bases = start.bases | {name: digest for name, digest in end.bases.items() if name in names}
        return lock

    def at_commit(self, view: Lock, name: str, commit: str | LockedSource) -> Lock:
        """The lock with a source at another commit. If that cannot be had, the source is among the lock's errors."""
        asked = repr([name, commit, [view.sources.get(moving) for moving in self.with_pins(name)]])
        if asked not in self._fetched:
            moved = self._with_commit(view, self.sources, name, commit)
            if view.sources.keys() - moved.sources.keys():
                return moved
            self._fetched[asked] = moved
        return self.move(view, self._fetched[asked], [name])

    def rewind(self, view: Lock, old: Lock, inputs: Iterable[str]) -> Lock:
        """The lock with these inputs where an older lock has them, and with today's patches."""
        for leader in self.leaders(inputs):
            for name in self.with_pins(leader):
                if name in old.bases:
                    view = self.move(view, old, [name])
                elif name in old.sources and view.position(name) not in (None, old.position(name)):
                    view = self.at_commit(view, name, old.sources[name])
        return view


class CurrentRun:
    """A run whose jobs have ended, as recovery changes it. It ends as the record that `build` prints."""

    def __init__(self, context: Context, work: Work, record: Record, warnings: list[str]) -> None:
        self.context, self.records, self.work = context, context.store.records, work
        self.lock = record.lock
        self.results = {result.job_id: result for result in record.images}
        self.cells = {result.cell for result in record.images}
        self._record = record.model_copy()
        self._warnings = warnings
        self._amended: dict[JobId, Result] = {}
        self._runs_of = functools.cache(self.records.runs)

    def whole_night(self) -> Record:
        """The night as all its runs have stored it by now, on any machine."""
        self.records.refresh()
        return self.records.find_night(self.lock.date) or self.record()

    def last_good(self, job_id: JobId) -> PastResult | None:
        """The job's last good result and its lock. None if it has none, or only a later one, or a withdrawn one."""
        good = self.records.last_good(job_id)
        if not good or good.time >= self.lock.time or not self.records.stands(good.result):
            return None
        lock = lock_behind(good.result, self._runs_of(good.date))
        if not lock:
            # A kill can lose the run's record, and then only the image's own sources are known.
            lock = Lock.at(good.time)
            lock.sources, lock.held = good.result.inputs.sources, good.result.held
        if lock.held and self.withdrawn_pass(job_id):
            lock = with_holds(lock, {})  # they had ended, and a rollback does not revive them
        return PastResult(lock, good.result)

    def withdrawn_pass(self, job_id: JobId) -> PastResult | None:
        """The job's newest result that passed without a hold after its last good one, and was then rolled back."""
        good = self.records.last_good(job_id)
        if not (good and good.result.held):
            return None
        for date in sorted((date for date in self.records.dates() if good.date < date < self.lock.date), reverse=True):
            for result in filter(None, (run.find(job_id) for run in self._runs_of(date))):
                if result.good and not result.held and (lock := lock_behind(result, self._runs_of(date))):
                    return PastResult(lock, result)
        return None

    def run_more(self, work: Work, options: Options) -> None:
        """Builds, checks and publishes jobs as a further run of the night, and takes over its results and warnings."""
        context = self.context
        run = run_jobs(context.store, context.state, work, options, context.observer, make_engine=context.make_engine)
        self.results |= {result.job_id: result for result in run.images if result.job_id not in work.supporting}
        self._record.warnings = [*self._record.warnings, *run.warnings]

    def to_amend(self, result: Result) -> list[Result]:
        """The copies in which to change a stored result: the one for `save`, and this run's own if it has one."""
        job_id = result.job_id
        copies = [self._amended.setdefault(job_id, result.model_copy())]
        if job_id in self.results and self.results[job_id].key == result.key:
            self.results[job_id] = self.results[job_id].model_copy()
            copies.append(self.results[job_id])
        return copies

    def save(self) -> None:
        """Stores the amended results and the warnings as one more run of the night."""
        if not (self._amended or self._warnings):
            return
        night = self.whole_night()
        keys = {result.job_id: result.key for result in night.images}
        # Another run may have built something else for a job meanwhile.
        images = [result for result in self._amended.values() if keys.get(result.job_id) == result.key]
        for result in images:
            result.finished = now()  # the latest result of a job wins
        if images or not set(self._warnings) <= set(night.warnings):
            self.records.add_run(Record(lock=night.lock, images=images, warnings=self._warnings, amends=True))
        self._amended.clear()

    def record(self) -> Record:
        """The run as it stands."""
        record = self._record.model_copy()
        record.lock = self.lock
        record.images = list(self.results.values())
        record.lanes = lane_times(record.images)
        record.warnings = list(dict.fromkeys([*record.warnings, *self._warnings]))
        return record
