"""Mends a run's failing cells: it finds what to hold, publishes with that held, and builds what was blocked."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from nightly.config.lock import Hold, Lock
from nightly.night.choosing import Work
from nightly.night.request import Options
from nightly.plan.model import Job, Plan
from nightly.records.notes import Case, Symptom, Trial
from nightly.records.record import JobId, Result
from nightly.recover import culprits
from nightly.recover.context import Budget, Context, OutOfBuilds
from nightly.recover.history import LastGoods, Sighting, fault_of_the_code
from nightly.recover.search import ever_fewer
from nightly.recover.tonight import Tonight
from nightly.recover.trial import HoldTrials
from nightly.recover.upstreams import position_of
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.log import logger

Names = frozenset[str]


@dataclass(frozen=True)
class Found:
    """A choice of holds with which the image passes."""

    view: Lock  # the cell's lock with these holds
    names: Names
    failures: dict[str, Symptom]  # how the image fails if one input is let go, as far as the budget let that be tried


class HoldSearch:
    """The search of one cell. It goes from the cell's lock, `view`, back towards the image's last good night."""

    def __init__(self, context: Context, failed: Result, symptom: Symptom, view: Lock, good: Sighting, jobs: list[Job]):
        """`jobs` are the failing one and those that it needs."""
        self._context, self._mover = context, context.mover
        self.failed, self.symptom, self.view, self.good = failed, symptom, view, good
        moved = self._mover.moved(good.lock, view, jobs)
        self.excluded = {name: why for name in moved if (why := self._cannot_be_held(name))}
        # What was held last night is the least likely to have been mended, so it is let go last.
        self.moved = sorted((name for name in moved if name not in self.excluded), key=good.lock.held.__contains__)

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for cells that fail alike after the same moves, which one search can speak for."""
        ends = [(name, position_of(self.good.lock, name), position_of(self.view, name)) for name in self.moved]
        return str(self.symptom), *(end for end in ends if end[0] in self.view.sources)

    def find(self, trials: HoldTrials, learnt: Iterable[Collection[str]]) -> Found | None:
        """The fewest holds that pass, or None if none does. What other cells have `learnt` is tried first."""
        tried: dict[Names, tuple[Lock, Trial]] = {}

        def passes(names: Names) -> bool:
            for view in () if names in tried else self.views(names):
                tried[names] = view, trials.verdict(self.symptom, view)
                if names:
                    verdict = "passes" if tried[names][1].passed else "fails"
                    self._context.observer.say(f"hold: {self} {verdict} with {', '.join(sorted(names))} held")
                if tried[names][1].passed:
                    break
            return names in tried and tried[names][1].passed

        best, vouched_for = None, [*learnt, self.good.lock.held]
        try:
            for names in ever_fewer(self.moved, [(), *vouched_for, self._named_by_step()], passes):
                best = names
        except OutOfBuilds:
            # With all held and none shown to be to blame, the night would only pass off an old image as new.
            if best is None or (len(best) == len(self.moved) and not any(map(best.issubset, vouched_for))):
                raise
        if best is None:
            return None
        released = {name: tried[best - {name}][1].symptom for name in best if best - {name} in tried}
        failures = {name: symptom for name, symptom in released.items() if symptom}
        return Found(self._with_holds(tried[best][0], best, failures), best, failures)

    def views(self, names: Collection[str]) -> list[Lock]:
        """The locks that hold these inputs: at later commits that a bisection cleared, then at the last good ones."""
        last_good = later = self._mover.rewind(self.view, self.good.lock, names)
        for name in names:
            if commit := self._later_good_commit(name):
                later = self._mover.at_commit(later, name, commit)
        views = [later, last_good] if later != last_good else [last_good]
        return [self._with_holds(view, names, {}) for view in views]

    def __str__(self) -> str:
        return f"{self.failed.image} in {self.failed.cell}"

    def _later_good_commit(self, name: str) -> str | None:
        hold = self.good.lock.held.get(name)
        case = culprits.load(self._context.store.records, culprits.of_hold(name, hold, self.view)) if hold else None
        commit = case.last_good.get(name) if case else None
        return commit if hold and commit != hold.commit else None

    def _with_holds(self, view: Lock, names: Collection[str], failures: dict[str, Symptom]) -> Lock:
        """The lock with a note of each hold. A pinned source that follows its holder back is held too."""
        held = dict(self.view.held)
        for leader in names:
            earlier = None if leader in failures else self.good.lock.held.get(leader)
            reason = earlier.reason if earlier else failures.get(leader, self.symptom).with_error
            for name in self._mover.with_pins(leader):
                commit, before = position_of(view, name), position_of(self.view, name)
                if commit and before and commit != before:
                    head = held[name].head if name in held else before
                    ahead = held[name].ahead if name in held else []
                    held[name] = Hold(commit=commit, head=head, since=self._since(leader), reason=reason, ahead=ahead)
        return view.model_copy(update={"held": held})

    def _since(self, name: str) -> str:
        holds = (lock.held.get(name) for lock in (self.good.lock, self.view))
        return min((hold.since for hold in holds if hold), default=self.view.date)

    def _cannot_be_held(self, name: str) -> str | None:
        since, tonight = (datetime.strptime(date, "%y%m%d%H") for date in (self._since(name), self.view.date))
        if (tonight - since).total_seconds() >= (self._context.planner.project.config.recover.hold or 0):
            return f"the hold of {name} since night {self._since(name)} has run out"
        rewound = self._mover.rewind(self.view, self.good.lock, [name])
        lost = [rewound.errors[other] for other in self.view.sources if other not in rewound.sources]
        return f"{name} cannot go back to its last good commit: {lost[0]}" if lost else None

    def _named_by_step(self) -> list[str]:
        """The inputs that the failing step mentions, as `RUN --mount=from=pytorch` does."""
        words = re.findall(r"[\w.-]+", self.failed.failure.step if self.failed.failure else "")
        return [name for name in self.moved if set(self._mover.with_pins(name)).intersection(words)]


_OF_THE_BUILD = ("status", "reason", "seconds", "spans", "log", "stored_log", "cache")


class Holding:
    """The holds of one run."""

    def __init__(self, context: Context, tonight: Tonight, options: Options, budget: Budget) -> None:
        self._context, self._tonight, self._options = context, tonight, options
        self._settings = context.planner.project.config.recover
        self._trials = HoldTrials(context, tonight.lock, options, budget)
        self._last_goods = LastGoods(context.store.records, tonight.lock)
        self._plan = tonight.work.plan
        self._searched: set[JobId] = set()
        self._learnt: list[frozenset[str]] = []

    def mend(self) -> None:
        """Goes in rounds, since an image that a hold unblocks may fail in its turn."""
        while searches := list(self._next_searches()):
            self._learn_from_other_runs()
            alike: dict[object, list[HoldSearch]] = defaultdict(list)
            for search in searches:
                alike[search.kind].append(search)
            found = {search: hold for group in alike.values() for search, hold in self._search_alike(group)}
            if found:
                self._publish(found)

    def _next_searches(self) -> Iterator[HoldSearch]:
        """Yields a search for each cell's first failure that has not had one."""
        cells: set[str] = set()
        for job_id, result in self._tonight.results.items():
            if job_id.cell in cells or job_id in self._searched or not (symptom := fault_of_the_code(result)):
                continue
            self._searched.add(job_id)
            if not (good := self._last_goods.find(job_id)):
                logger.warning(f"nothing is held for {job_id.image} in {job_id.cell}: it has no earlier good night")
                continue
            if (job := self._plan.jobs[job_id]).build and job.build.key == result.key:
                self._trials.learn(job, symptom)
            cells.add(job_id.cell)
            view = self._tonight.lock.for_cell(job_id.cell)
            yield HoldSearch(self._context, result, symptom, view, good, self._plan.with_needs({job_id}))

    def _learn_from_other_runs(self) -> None:
        held = (frozenset(result.held) for result in self._tonight.whole_night().images if result.held)
        self._learnt = list(dict.fromkeys([*self._learnt, *held]))

    def _search_alike(self, searches: list[HoldSearch]) -> Iterator[tuple[HoldSearch, Found]]:
        """Searches in the first cell, and then tries its answer in all the others at once."""
        first, *others = searches
        try:
            found = self._search(first)
        except (NightlyError, OutOfBuilds) as error:
            self._gave_up(searches, error)
            return
        if not found:
            self._say_why_not(searches)
            return
        yield first, found
        self._learnt.insert(0, found.names)
        views = {s.failed.job_id: view for s in others for view in s.views(found.names.intersection(s.moved))[:1]}
        self._trials.try_together({search.failed.job_id: search.symptom for search in others}, views)
        for search in others:
            try:
                if found := self._search(search):
                    yield search, found
                else:
                    self._say_why_not([search])
            except (NightlyError, OutOfBuilds) as error:
                self._gave_up([search], error)

    def _search(self, search: HoldSearch) -> Found | None:
        stop.check()
        found = search.find(self._trials, self._learnt)
        if found and (unproven := sorted(found.names - found.failures.keys())):
            logger.warning(f"{search} may hold {', '.join(unproven)} needlessly: it could not be tried at the head")
        return found

    def _gave_up(self, searches: list[HoldSearch], error: Exception) -> None:
        spent = f"tonight's {self._settings.builds} builds for recovery do not cover it; `recover.builds` allows more"
        self._nothing_held(searches, spent if isinstance(error, OutOfBuilds) else f"the search stopped: {error}")

    def _say_why_not(self, searches: list[HoldSearch]) -> None:
        first = searches[0]
        if first.excluded:
            why = "; ".join(first.excluded.values())
        elif first.moved:
            why = f"it fails even with {', '.join(first.moved)} as in its last good night"
        else:
            why = "no source or base has moved since its last good night"
        self._nothing_held(searches, why)

    def _nothing_held(self, searches: list[HoldSearch], why: str) -> None:
        cells = ", ".join(search.failed.cell for search in searches)
        logger.warning(f"nothing is held for {searches[0].failed.image} in {cells}: {why}")

    def _publish(self, found: Mapping[HoldSearch, Found]) -> None:
        tonight = self._tonight
        self._plan = plan = self._plan_with({search.failed.cell: hold.view for search, hold in found.items()})
        wanted = self._with_unblocked({search.failed.job_id for search in found})
        # What has passed tonight is only built on, and needs no second look at its optional checks.
        jobs = [
            job if job.id in wanted else replace(job, checks=tuple(c for c in job.checks if c.spec.required))
            for job in plan.with_needs(wanted)
        ]
        supporting = frozenset(job.id for job in jobs) - wanted
        if self._settings.bisect:
            for search, hold in found.items():
                self._open_cases(search, hold)
        run = self._context.run(Work(plan, jobs, amends=True, supporting=supporting), self._options)
        tonight.lock = plan.lock
        tonight.take(run, wanted)
        for result in (tonight.results[job_id] for job_id in wanted):
            if result.good and (built := self._trials.built.get(result.digest or "")) and built.cell == result.cell:
                tonight.add_to(result, **{name: getattr(built, name) for name in _OF_THE_BUILD})
        stop.check()

    def _plan_with(self, views: Mapping[str, Lock]) -> Plan:
        """Plans with these cells' holds. An image that has passed tonight is marked as ahead, and keeps its tags."""
        lock, planner = self._tonight.lock, self._context.planner
        for cell, view in views.items():
            lock = lock.with_cell(cell, view)
        plan = planner.plan(lock)
        for result in self._tonight.whole_night().images:
            job = plan.jobs.get(result.job_id)
            if result.cell in views and result.good and job and job.build and job.build.key != result.key:
                view = lock.for_cell(result.cell)
                ahead = {
                    name: hold.model_copy(update={"ahead": sorted({*hold.ahead, job.name})})
                    for name, hold in view.held.items()
                    if name in job.held and (name not in result.held or result.held[name].commit != hold.commit)
                }
                lock = lock.with_cell(result.cell, view.model_copy(update={"held": view.held | ahead}))
        return plan if lock == plan.lock else planner.plan(lock)

    def _with_unblocked(self, mended: set[JobId]) -> set[JobId]:
        """These jobs, and the blocked ones that wait for nothing else."""
        results, jobs = self._tonight.results, self._tonight.work.jobs
        variants = self._plan.project.config.variants
        blocked = {}
        for job in (job for job in jobs if results[job.id].status == "blocked"):
            after = variants[job.cell.variant].after if variants else ()
            waits_for = {*job.needs, *(other.id for other in jobs if other.cell.variant in after)}
            blocked[job.id] = {job_id for job_id in waits_for if not results[job_id].good}
        wanted = set(mended)
        while freed := {job_id for job_id, lacks in blocked.items() if lacks and lacks <= wanted} - wanted:
            wanted |= freed
        return wanted

    def _open_cases(self, search: HoldSearch, found: Found) -> None:
        """Leaves each hold to be bisected: from the lock that passes, to the same with that one input at its head."""
        good, context, last = found.view.model_copy(update={"held": {}}), self._context, search.good.result
        for name, symptom in found.failures.items():
            blank = self._plan.jobs[symptom.job_id].blank_result()
            case = Case(
                night=good.date,
                symptom=symptom,
                good=good,
                good_result=last if last.key == blank.key else blank,
                good_was_built=last.job_id == blank.job_id and last.key != blank.key,
                bad=context.mover.move(good, search.view, [name]),
            )
            culprits.open_case(context, culprits.of_hold(name, found.view.held[name], found.view), case)
