"""Mends a run's failing cells: it finds what to hold, publishes with that held, and builds what was blocked."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from nightly.config.lock import Hold, Lock, night_time
from nightly.night.choosing import Work
from nightly.night.context import Context, CurrentRun, with_holds
from nightly.night.culprits import case_of_hold, load_case, open_case
from nightly.night.request import Options
from nightly.night.search import shrinking_holds
from nightly.night.symptoms import PastResult, fault_of_the_code
from nightly.night.trials import Budget, OutOfBuilds, Trials, required_checks, run_again, trial_work
from nightly.plan.model import Job, Plan, PlannedCheck
from nightly.records import kinds
from nightly.records.kinds import Case, Symptom, Trial
from nightly.records.record import JobId, Result
from nightly.support import stop
from nightly.support.errors import NightlyError, logger
from nightly.support.text import fingerprint

Names = frozenset[str]


class Found(NamedTuple):
    """A choice of holds with which the image passes."""

    view: Lock  # the cell's lock with these holds
    names: Names
    failures: dict[str, Symptom]  # how the image fails if one input is let go, as far as the budget let that be tried


class HoldSearch:
    """The search of one cell. It goes from the cell's lock, `view`, back towards the image's last good night."""

    def __init__(self, context: Context, plan: Plan, failed: Result, symptom: Symptom, view: Lock, good: PastResult):
        self._context, self._mover = context, context.mover
        self.failed, self.symptom, self.view, self.good = failed, symptom, view, good
        self.moved: list[str] = []
        self._excluded: list[str] = []  # why the other inputs that moved cannot be held
        for name in self._mover.moved(good.lock, view, plan.with_needs({failed.job_id})):
            if why := self._cannot_be_held(name):
                self._excluded.append(why)
            else:
                self.moved.append(name)
        # What was held last night is the least likely to have been mended, so it is let go last.
        self.moved.sort(key=lambda name: name in good.lock.held)

    def __str__(self) -> str:
        return f"{self.failed.image} in {self.failed.cell}"

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for cells that fail alike after the same moves, which one search can speak for."""
        sources = [name for name in self.moved if name in self.view.sources]
        moves = [(name, self.good.lock.position(name), self.view.position(name)) for name in sources]
        return str(self.symptom), *moves

    def find(
        self, verdict: Callable[[Lock], Trial], coming: Callable[[Iterable[Lock]], None], learnt: Iterable[Names]
    ) -> Found | None:
        """The fewest holds that pass, or None if none does. What other cells have `learnt` is tried first."""
        views: dict[Names, Lock] = {}
        trials: dict[Names, Trial] = {}

        def passes(names: Names) -> bool:
            if names not in trials:
                for view in self.views(names):
                    trial = verdict(view)
                    views[names], trials[names] = view, trial
                    if names:
                        outcome = "passes" if trial.passed else "fails"
                        self._context.observer.say(f"hold: {self} {outcome} with {', '.join(sorted(names))} held")
                    if trial.passed:
                        break
            return trials[names].passed

        def foresee(candidates: list[Names]) -> None:
            if candidates[0] not in trials:
                coming(self.views(names)[0] for names in candidates if names not in trials)

        best = None
        held_before = [*learnt, frozenset(self.good.lock.held)]
        try:
            for names in shrinking_holds(self.moved, [(), *held_before, self._named_by_step()], passes, foresee):
                best = names
        except OutOfBuilds:
            # With all held and none shown to be to blame, the night would only pass off an old image as new.
            if best is None or (len(best) == len(self.moved) and not any(map(best.issubset, held_before))):
                raise
        if best is None:
            return None
        failures = {}
        for name in best:
            let_go = trials.get(best - {name})
            if let_go and let_go.symptom:
                failures[name] = let_go.symptom
        return Found(self._note_holds(views[best], best, failures), best, failures)

    def why_not(self) -> str:
        """Why `find` found nothing."""
        if self._excluded:
            return "; ".join(self._excluded)
        if self.moved:
            return f"it fails even with {', '.join(self.moved)} as in its last good night"
        return "no source or base has moved since its last good night"

    def views(self, names: Collection[str]) -> list[Lock]:
        """The locks that hold these inputs: at later commits that a bisection cleared, then at the last good ones."""
        last_good = later = self._mover.rewind(self.view, self.good.lock, names)
        pause = self._context.store.records.read(kinds.PAUSE, kinds.cell_id(self.failed.cell))
        withdrawn = pause.commits if pause else []
        for name in names:
            if hold := self.good.lock.held.get(name):
                case = load_case(self._context.store.records, case_of_hold(name, hold.commit, hold.symptom, self.view))
                if case and case.last_good.get(name) not in (None, hold.commit, *withdrawn):
                    later = self._mover.at_commit(later, name, case.last_good[name])
        views = [later, last_good] if later != last_good else [last_good]
        return [self._note_holds(view, names, {}) for view in views]

    def _note_holds(self, view: Lock, names: Collection[str], failures: dict[str, Symptom]) -> Lock:
        """The lock with a note of each hold. A pinned source that follows its holder back is held too."""
        held = dict(self.view.held)
        for leader in names:
            failure = failures.get(leader, self.symptom)
            symptom, reason = str(failure), failure.with_error
            if leader not in failures and (last_night := self.good.lock.held.get(leader)):
                symptom, reason = last_night.symptom, last_night.reason
            for name in self._mover.with_pins(leader):
                commit, head = view.position(name), self.view.position(name)
                if commit and head and commit != head:
                    hold = Hold(commit=commit, head=head, since=self._since(leader), symptom=symptom, reason=reason)
                    ends = [lock.sources[name] for lock in (view, self.view) if name in lock.sources]
                    hold.versions = {source.commit: source.label for source in ends if source.pypi}
                    if name in held:  # for another image tonight, so `self.view` is not at the head either
                        hold.head, hold.ahead = held[name].head, held[name].ahead
                        hold.versions |= held[name].versions
                    held[name] = hold
        return with_holds(view, held)

    def _since(self, name: str) -> str:
        starts = [lock.held[name].since for lock in (self.good.lock, self.view) if name in lock.held]
        return min(starts, default=self.view.date)

    def _cannot_be_held(self, name: str) -> str | None:
        age = night_time(self.view.date) - night_time(self._since(name))
        if age.total_seconds() >= (self._context.planner.project.config.recover.hold or 0):
            return f"the hold of {name} since night {self._since(name)} has run out"
        rewound = self._mover.rewind(self.view, self.good.lock, [name])
        lost = [rewound.errors[other] for other in self.view.sources if other not in rewound.sources]
        return f"{name} cannot go back to its last good commit: {lost[0]}" if lost else None

    def _named_by_step(self) -> list[str]:
        """The inputs that the failing step mentions, as `RUN --mount=from=pytorch` does."""
        words = re.findall(r"[\w.-]+", self.failed.failure.step if self.failed.failure else "")
        return [name for name in self.moved if set(self._mover.with_pins(name)).intersection(words)]


class Holds:
    """The holds of one run."""

    def __init__(self, run: CurrentRun, options: Options, budget: Budget) -> None:
        self._run, self._context, self._options = run, run.context, options
        self._budget = budget
        self._settings = run.context.planner.project.config.recover
        self._trials = Trials(run.context, run.context.store.scope, budget)
        self._first_lock = run.lock  # trials start from this, whatever other cells have held since
        self._plan = run.work.plan
        self._searched: set[JobId] = set()
        self._learnt: list[Names] = []  # what has been held tonight, in any run

    def mend(self) -> None:
        """Goes in rounds, since an image that a hold unblocks may fail in its turn."""
        while searches := self._next_searches():
            self._learnt += [frozenset(result.held) for result in self._run.whole_night().images if result.held]
            alike: dict[object, list[HoldSearch]] = defaultdict(list)
            for search in searches:
                alike[search.kind].append(search)
            found: dict[HoldSearch, Found] = {}
            for group in alike.values():
                found.update(self._search_alike(group))
            if found:
                self._publish(found)

    def _next_searches(self) -> list[HoldSearch]:
        """A search for each cell's first failure that has not had one."""
        searches: dict[str, HoldSearch] = {}
        for job_id, result in self._run.results.items():
            symptom = fault_of_the_code(result)
            if not symptom or job_id.cell in searches or job_id in self._searched:
                continue
            self._searched.add(job_id)
            good = self._run.last_good(job_id)
            if not good:
                logger.warning(f"nothing is held for {job_id.image} in {job_id.cell}: it has no earlier good night")
                continue
            job = self._plan.jobs[job_id]
            if job.build and job.build.key == result.key:  # so the head needs no trial
                self._trials.known[self._trial_name(job)] = Trial(passed=False, symptom=symptom)
            view = self._run.lock.for_cell(job_id.cell)
            searches[job_id.cell] = HoldSearch(self._context, self._plan, result, symptom, view, good)
        return list(searches.values())

    def _search_alike(self, searches: list[HoldSearch]) -> Iterator[tuple[HoldSearch, Found]]:
        """Searches in the first cell, and then tries its answer in all the others at once."""
        first, *others = searches
        found = self._search(first, speaks_for=searches)
        if not found:
            return
        yield first, found
        self._learnt.insert(0, found.names)
        views = {search: search.views(found.names.intersection(search.moved))[0] for search in others}
        with contextlib.suppress(OutOfBuilds):  # which each cell's own search meets again, like any fault
            self._try(self._work_for(views), others)
        for search in others:
            if found := self._search(search, speaks_for=[search]):
                yield search, found

    def _search(self, search: HoldSearch, speaks_for: list[HoldSearch]) -> Found | None:
        """The search's answer, or else a warning that says why these cells get no hold."""
        stop.check()
        try:
            if found := search.find(partial(self._verdict, search), partial(self._try_ahead, search), self._learnt):
                if unproven := ", ".join(sorted(found.names - found.failures.keys())):
                    logger.warning(f"{search} may hold {unproven} needlessly: it could not be tried at the head")
                return found
            why = search.why_not()
        except OutOfBuilds:
            why = f"tonight's {self._budget.limit} builds for recovery do not cover it; `recover.builds` allows more"
        except NightlyError as error:
            why = f"the search stopped: {error}"
        cells = ", ".join(other.failed.cell for other in speaks_for)
        logger.warning(f"nothing is held for {search.failed.image} in {cells}: {why}")
        return None

    def _verdict(self, search: HoldSearch, view: Lock) -> Trial:
        """Whether the search's image passes with this lock. A fault of the machine is raised."""
        work = self._work_for({search: view})
        if faults := self._try(work, [search]):
            raise NightlyError(faults[0])
        return self._trials.known.get(self._trial_name(work.jobs[-1]), Trial(passed=False))

    def _try(self, work: Work, searches: list[HoldSearch]) -> list[str]:
        """Makes these cells' new trials side by side, as many as the budget covers. Returns the machine's faults."""
        jobs = {search: work.plan.jobs[search.failed.job_id] for search in searches}
        new = [search for search, job in jobs.items() if self._trials.is_new(self._trial_name(job), job)]
        if not new:
            return []
        preview = self._trials.preview(work)
        by_search = {}
        for search in new:
            by_search[search] = [result for result in preview.values() if result.cell == search.failed.cell]
        paid = self._trials.pay_for(by_search)
        record = self._trials.run(self._with_checks(work.plan, paid, preview), self._options)
        return self._note(work.plan, paid, record.images)

    def _try_ahead(self, search: HoldSearch, views: Iterable[Lock]) -> None:
        """If the first of these needs a build, the other builders try the next ones. `_verdict` then knows them."""
        works: dict[str, Work] = {}
        previews = {}
        for view in views:
            work = self._work_for({search: view})
            name = self._trial_name(work.jobs[-1])
            if name not in works and self._trials.is_new(name, work.jobs[-1]):
                preview = self._trials.preview(work)
                if not works and (preview[search.failed.job_id].digest or self._trials.width(work) == 1):
                    return
                works[name], previews[name] = self._with_checks(work.plan, [search], preview), preview.values()
            if not works or len(works) == self._trials.width(work):
                break
        paid = [works[name] for name in self._trials.pay_for(previews)]
        for work, results in zip(paid, self._trials.run_side_by_side(paid, self._options), strict=True):
            self._note(work.plan, [search], results)

    def _work_for(self, views: Mapping[HoldSearch, Lock]) -> Work:
        plan = self._context.planner.plan(_with_views(self._first_lock, views))
        return trial_work(plan, {search.failed.job_id for search in views}, required_checks)

    def _trial_name(self, job: Job) -> str:
        definitions = [check.definition for check in required_checks(job)]
        return fingerprint(["hold", self._first_lock.time.isoformat(), job.build and job.build.key, definitions])

    def _with_checks(self, plan: Plan, searches: list[HoldSearch], preview: Mapping[JobId, Result]) -> Work:
        symptoms = {search.failed.job_id: search.symptom for search in searches}

        def checks_of(job: Job) -> Iterator[PlannedCheck]:
            digest = preview[job.id].digest
            is_old = digest and digest not in self._trials.built
            for check in required_checks(job):
                # An old image faces the failing check anew: the world may have moved since it passed.
                is_failing = job.id in symptoms and check.name == symptoms[job.id].check and not check.is_benchmark
                yield run_again(check, self._first_lock.date) if is_old and is_failing else check

        return trial_work(plan, set(symptoms), checks_of)

    def _note(self, plan: Plan, searches: list[HoldSearch], results: list[Result]) -> list[str]:
        symptoms = {search.failed.job_id: search.symptom for search in searches}
        self._trials.leave_to_prune(results)
        faults = []
        for job_id in symptoms:
            failed = next((result for result in results if result.cell == job_id.cell and not result.good), None)
            symptom = fault_of_the_code(failed) if failed else None
            if symptom and symptom.cause not in (None, symptoms[job_id].cause):
                symptom = None  # it ran out of memory or time, which says nothing of its commits
            records = self._run.records
            if failed and not symptom and not records.is_withdrawn(failed.digest or failed.own_tag):
                faults.append(f"{failed.image} {failed.status}: {failed.reason}")
            else:
                self._trials.remember(self._trial_name(plan.jobs[job_id]), Trial(passed=not failed, symptom=symptom))
        return faults

    def _publish(self, found: Mapping[HoldSearch, Found]) -> None:
        self._plan = plan = self._plan_with({search: hold.view for search, hold in found.items()})
        wanted = self._with_unblocked({search.failed.job_id for search in found})
        # What has passed tonight is only built on, and its optional checks need not run again.
        jobs = [
            job if job.id in wanted else replace(job, checks=required_checks(job)) for job in plan.with_needs(wanted)
        ]
        supporting = frozenset(job.id for job in jobs) - wanted
        if self._settings.bisect:
            for search, hold in found.items():
                self._open_cases(search, hold)
        self._run.run_more(Work(plan, jobs, amends=True, supporting=supporting), self._options)
        self._run.lock = plan.lock

        # That run reused what the trials built, and the record should tell of those builds.
        for job_id in wanted:
            result = self._run.results[job_id]
            built = self._trials.built.get(result.digest or "")
            if result.good and built and built.cell == result.cell:
                for amended in self._run.to_amend(result):
                    amended.status, amended.reason = built.status, built.reason
                    amended.take_build_of(built)
        stop.check()

    def _plan_with(self, views: Mapping[HoldSearch, Lock]) -> Plan:
        """Plans with these cells' holds. An image that has passed tonight is marked as ahead, and keeps its tags."""
        lock = _with_views(self._run.lock, views)
        plan = self._context.planner.plan(lock)
        cells = {search.failed.cell for search in views}
        for result in self._run.whole_night().images:
            job = plan.jobs.get(result.job_id)
            if result.cell in cells and result.good and job and job.build and job.build.key != result.key:
                view = lock.for_cell(result.cell).model_copy(deep=True)
                for name, hold in view.held.items():
                    has_the_hold = name in result.held and result.held[name].commit == hold.commit
                    if name in job.held and not has_the_hold:
                        hold.ahead = sorted({*hold.ahead, job.name})
                lock = lock.with_cell(result.cell, view)
        return plan if lock == plan.lock else self._context.planner.plan(lock)

    def _with_unblocked(self, mended: set[JobId]) -> set[JobId]:
        """These jobs, and the blocked ones that wait for nothing else."""
        results, jobs = self._run.results, self._run.work.jobs
        variants = self._plan.project.config.variants
        lacking = {}
        for job in jobs:
            if results[job.id].status == "blocked":
                after = variants[job.cell.variant].after if variants else ()
                waits_for = {*job.needs, *(other.id for other in jobs if other.cell.variant in after)}
                lacking[job.id] = {job_id for job_id in waits_for if not results[job_id].good}
        wanted = set(mended)
        while True:
            freed = {job_id for job_id, lacks in lacking.items() if lacks and lacks <= wanted}
            if freed <= wanted:
                return wanted
            wanted |= freed

    def _open_cases(self, search: HoldSearch, found: Found) -> None:
        """Leaves each hold to be bisected: from the lock that passes, to the same with that one input at its head."""
        good, last = with_holds(found.view, {}), search.good.result
        for name, symptom in found.failures.items():
            blank = self._plan.jobs[symptom.job_id].blank_result()
            case = Case(
                night=good.date,
                symptom=symptom,
                good=good,
                good_result=last if last.key == blank.key else blank,
                good_was_built=last.job_id == blank.job_id and last.key != blank.key,
                bad=self._context.mover.move(good, search.view, [name]),
            )
            hold = found.view.held[name]
            mended = self._run.withdrawn_pass(search.failed.job_id)
            if mended:  # the culprit lies after that
                case.good, case.good_result = self._context.mover.move(good, mended.lock, [name]), blank
            case_name = case_of_hold(name, hold.commit, hold.symptom, found.view)
            open_case(self._context, case_name, case, mended.lock.date if mended else "")


def _with_views(lock: Lock, views: Mapping[HoldSearch, Lock]) -> Lock:
    for search, view in views.items():
        lock = lock.with_cell(search.failed.cell, view)
    return lock
