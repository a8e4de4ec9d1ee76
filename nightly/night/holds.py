"""Decides a hold: the fewest inputs that must stay as in a failing job's last good night, for it to pass."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from nightly.attempt.model import Attempt, Outcome
from nightly.config.lock import Hold, Lock, night_time
from nightly.night.context import Context, required_checks
from nightly.night.culprits import GoodEnd, good_end, open_case
from nightly.night.mover import with_holds
from nightly.night.search import shrinking_holds
from nightly.night.symptoms import fault_of_the_code
from nightly.night.trials import Budget, OutOfBuilds, Trials
from nightly.plan.model import Job, PlannedCheck
from nightly.records.cases import case_of_hold
from nightly.records.inputs import Inputs
from nightly.records.kinds import Case, Symptom, Trial
from nightly.records.record import Result
from nightly.support.errors import NightlyError, logger
from nightly.support.stop import Once
from nightly.support.text import fingerprint

Names = frozenset[str]


class NoHold(NightlyError):
    """Nothing can be held, for the reason that it gives."""


class Held(NamedTuple):
    """A choice of holds with which the image passes."""

    lock: Lock  # the cell's, with these holds
    names: Names
    failures: dict[str, Symptom]  # how the image fails if one input is let go, as far as the budget let that be tried


class Holds:
    """The holds of one run. Of the cells that fail alike, the first searches, and the others try its answer first."""

    def __init__(self, context: Context, budget: Budget, held_tonight: Iterable[Result]) -> None:
        self._context, self._budget = context, budget
        self._trials = Trials(context, budget)
        self._learnt = [frozenset(result.held) for result in held_tonight]
        self._first_searches: Once[tuple[HoldSearch, Held]] = Once(keep_errors=True)
        self._refusals: dict[tuple[str, str], list[str]] = defaultdict(list)  # the cells, by image and reason

    def find(self, failed: Result, inputs: Inputs) -> Lock | None:
        """The cell's lock with the holds that mend this result, or None if there are none."""
        symptom = fault_of_the_code(failed)
        if not symptom:
            return None
        try:
            search = HoldSearch(self._context, self._trials, failed, symptom, inputs)
            first, held = self._first_searches(search.kind, lambda: (search, search.find(self._learnt, wide=True)))
            if first is not search:
                held = search.find([held.names, *self._learnt], wide=False)
            self._learnt.append(held.names)
            if self._context.config.recover.bisect:
                search.open_cases(held)
        except OutOfBuilds:
            why = f"tonight's {self._budget.limit} builds for recovery do not cover it; `recover.builds` allows more"
        except NightlyError as error:
            why = str(error) if isinstance(error, NoHold) else f"the search stopped: {error}"
        else:
            return held.lock
        self._refusals[failed.image, why].append(failed.cell)
        return None

    def warn_of_refusals(self) -> None:
        """Gives one warning for all the cells that got no hold for the same reason."""
        for (image, why), cells in self._refusals.items():
            logger.warning(f"nothing is held for {image} in {', '.join(sorted(cells))}: {why}")


class HoldSearch:
    """The search for one job. It goes from the inputs that failed back towards the job's last good night."""

    def __init__(self, context: Context, trials: Trials, failed: Result, symptom: Symptom, inputs: Inputs) -> None:
        self._context, self._mover, self._trials = context, context.mover, trials
        self._failed, self._symptom, self._inputs, self._head = failed, symptom, inputs, inputs.lock
        self._good = self._good_end()
        self._moved: list[str] = []
        self._excluded: list[str] = []  # why the other inputs that moved cannot be held
        self._tests = symptom.tests  # the only ones of the failing check that a trial runs
        head = context.attempt(inputs, [failed.job_id], "hold")
        for attempt in (head, context.attempt(inputs, [failed.job_id], "hold", self._checks)):
            trials.known[self._trial_name(attempt)] = Trial(passed=False, symptom=symptom)
        for name in self._mover.moved(self._good.lock, self._head, head.jobs[-1]):
            if why := self._cannot_be_held(name):
                self._excluded.append(why)
            else:
                self._moved.append(name)
        # What was held last night is the least likely to have been mended, so it is let go last.
        self._moved.sort(key=lambda name: name in self._good.lock.held)
        self._tried: dict[Names, tuple[Lock, Trial]] = {}

    def _good_end(self) -> GoodEnd:
        good = good_end(self._context, self._failed.job_id)
        if not good:
            raise NoHold("it has no earlier good night")
        if self._symptom.check in self._context.history.failing(good.result):
            raise NoHold(f"its last good image fails {self._symptom.check} too")
        return good

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for cells that fail alike after the same moves, which one search can speak for."""
        sources = [name for name in self._moved if name in self._head.sources]
        moves = [(name, self._good.lock.position(name), self._head.position(name)) for name in sources]
        return str(self._symptom), *moves

    def find(self, learnt: Iterable[Names], *, wide: bool) -> Held:
        """The fewest holds that pass. What other cells have `learnt` is tried first. A wide search fills the pool."""
        held = self._search(learnt, wide=wide)
        if self._tests:
            # The whole suite has yet to pass there. If it does not, other tests have broken too, and it must decide.
            self._tests = []
            whole = self._context.attempt(replace(self._inputs, lock=held.lock), [self._failed.job_id], "hold")
            name = self._trial_name(whole)
            self._trials.make({name: whole}, self._judge)
            if not self._trials.known[name].passed:
                self._tried.clear()
                return self._search(learnt, wide=wide)
        return held

    def _search(self, learnt: Iterable[Names], *, wide: bool) -> Held:
        best = None
        held_before = [*learnt, frozenset(self._good.lock.held)]
        guesses = [(), *held_before, self._named_by_step()]
        try:
            for names in shrinking_holds(
                self._moved, guesses, self._passes, self._try_ahead if wide else lambda _: None
            ):
                best = names
        except OutOfBuilds:
            # With all held and none shown to be to blame, the night would only pass off an old image as new.
            if best is None or (len(best) == len(self._moved) and not any(map(best.issubset, held_before))):
                raise
        if best is None:
            raise NoHold(self._why_not())
        let_go = {name: self._tried[best - {name}][1].symptom for name in best if best - {name} in self._tried}
        failures = {name: symptom for name, symptom in let_go.items() if symptom}
        if unproven := ", ".join(sorted(best - failures.keys())):
            logger.warning(f"{self._where} may hold {unproven} needlessly: it could not be tried at the head")
        return Held(self._note_holds(self._tried[best][0], best, failures), best, failures)

    @property
    def _where(self) -> str:
        return f"{self._failed.image} in {self._failed.cell}"

    def _why_not(self) -> str:
        if self._excluded:
            return "; ".join(self._excluded)
        if self._moved:
            return f"it fails even with {', '.join(self._moved)} as in its last good night"
        return "no source or base has moved since its last good night"

    def _passes(self, names: Names) -> bool:
        for lock in () if names in self._tried else self._locks(names):
            name, attempt = self._trial(lock)
            self._trials.make({name: attempt}, self._judge)
            self._tried[names] = lock, (trial := self._trials.known.get(name, Trial(passed=False)))
            if names:
                verdict = "passes" if trial.passed else "fails"
                self._context.observer.say(f"hold: {self._where} {verdict} with {', '.join(sorted(names))} held")
            if trial.passed:
                break
        return self._tried[names][1].passed

    def _try_ahead(self, candidates: list[Names]) -> None:
        """If the first of these needs a build, the other builders try the next ones. `_passes` then knows them."""
        if candidates[0] in self._tried:
            return
        name, first = self._trial(self._locks(candidates[0])[0])
        if not self._trials.is_new(name, first) or self._context.executor.preview(first)[self._failed.job_id].digest:
            return
        untried = [names for names in dict.fromkeys(candidates) if names not in self._tried]
        self._trials.make(
            dict(self._trial(self._locks(one)[0]) for one in untried[: self._trials.width(first)]), self._judge
        )

    def _trial(self, lock: Lock) -> tuple[str, Attempt]:
        context, job_id = self._context, self._failed.job_id
        inputs = replace(self._inputs, lock=lock)
        attempt = context.attempt(inputs, [job_id], "hold", self._checks)
        name, preview = self._trial_name(attempt), context.executor.preview(attempt)[job_id]
        if preview.digest and not context.executor.has_built(preview):
            attempt = context.attempt(inputs, [job_id], "hold", self._checks_of_old_image)
        return name, attempt

    def _is_failing(self, job: Job, check: PlannedCheck) -> bool:
        return (job.id, check.name, check.is_benchmark) == (self._failed.job_id, self._symptom.check, False)

    def _checks(self, job: Job) -> list[PlannedCheck]:
        return [check.only(self._tests) if self._is_failing(job, check) else check for check in required_checks(job)]

    def _checks_of_old_image(self, job: Job) -> Iterable[PlannedCheck]:
        """An old image faces the failing check anew: the world may have moved since it passed."""
        for check in self._checks(job):
            yield check.varied(self._context.date) if self._is_failing(job, check) else check

    def _trial_name(self, attempt: Attempt) -> str:
        job = attempt.jobs[-1]
        generations = [attempt.inputs.generations[one.name].name for one in attempt.jobs]
        definitions = [check.definition for check in job.checks]
        return fingerprint(["hold", self._head.time.isoformat(), job.key, definitions, generations])

    def _judge(self, results: Outcome) -> Trial:
        """A fault of the machine says nothing of the commits, and is raised."""
        failed = next((result for result in results.values() if not result.good), None)
        if not failed:
            return Trial(passed=True)
        symptom = fault_of_the_code(failed)
        if symptom and symptom.cause in (None, self._symptom.cause):  # else it ran out of memory or time
            return Trial(passed=False, symptom=symptom)
        if self._context.history.is_withdrawn(failed):
            return Trial(passed=False)
        raise NightlyError(f"{failed.image} {failed.status}: {failed.reason}")

    def _locks(self, names: Collection[str]) -> list[Lock]:
        """The locks that hold these inputs: at later commits that a bisection cleared, then at the last good ones."""
        last_good = later = self._mover.rewind(self._head, self._good.lock, names)
        pause = self._context.history.pauses.get(self._failed.cell)
        withdrawn = pause.commits if pause else []
        for name in self._good.lock.held.keys() & names:
            hold = self._good.lock.held[name]
            case = self._context.store.records.case(case_of_hold(name, hold.commit, hold.symptom, self._head.sources))
            if case and case.last_good.get(name) not in (None, hold.commit, *withdrawn):
                later = self._mover.at_commit(later, name, case.last_good[name])
        locks = [later, last_good] if later != last_good else [last_good]
        return [self._note_holds(lock, names, {}) for lock in locks]

    def _note_holds(self, lock: Lock, names: Collection[str], failures: dict[str, Symptom]) -> Lock:
        """The lock with a note of each hold. A pinned source that follows its holder back is held too."""
        held = dict(self._head.held)
        for leader in names:
            failure = failures.get(leader, self._symptom)
            why = {"symptom": str(failure), "reason": failure.with_error, "since": self._since(leader)}
            if leader not in failures and (last_night := self._good.lock.held.get(leader)):
                why |= {"symptom": last_night.symptom, "reason": last_night.reason}
            for name in self._mover.with_pins(leader):
                if hold := self._hold_of(name, lock):
                    held[name] = hold.model_copy(update=why)
        return with_holds(lock, held)

    def _hold_of(self, name: str, lock: Lock) -> Hold | None:
        commit, head = lock.position(name), self._head.position(name)
        if not (commit and head) or commit == head:
            return None
        hold = Hold(commit=commit, head=head, since="")
        if name in lock.sources and lock.sources[name].pypi:
            hold.versions = {commit: lock.sources[name].label, head: self._head.sources[name].label}
        if earlier := self._head.held.get(name):  # for a parent tonight, so what failed was not the head either
            hold.head, hold.versions = earlier.head, hold.versions | earlier.versions
        return hold

    def _since(self, name: str) -> str:
        starts = [lock.held[name].since for lock in (self._good.lock, self._head) if name in lock.held]
        return min(starts, default=self._head.date)

    def _cannot_be_held(self, name: str) -> str | None:
        age = night_time(self._head.date) - night_time(self._since(name))
        if age.total_seconds() >= (self._context.config.recover.hold or 0):
            return f"the hold of {name} since night {self._since(name)} has run out"
        rewound = self._mover.rewind(self._head, self._good.lock, [name])
        lost = [rewound.errors[other] for other in self._head.sources if other not in rewound.sources]
        return f"{name} cannot go back to its last good commit: {lost[0]}" if lost else None

    def _named_by_step(self) -> list[str]:
        """The inputs that the failing step mentions, as `RUN --mount=from=pytorch` does."""
        words = re.findall(r"[\w.-]+", self._failed.failure.step if self._failed.failure else "")
        return [name for name in self._moved if set(self._mover.with_pins(name)).intersection(words)]

    def open_cases(self, held: Held) -> None:
        """Leaves each hold to be bisected: from the lock that passes, to the same with that one input at its head."""
        good, last, mended = with_holds(held.lock, {}), self._good.result, self._good.mended
        for name, symptom in held.failures.items():
            blank = self._context.jobs(held.lock, [symptom.job_id])[-1].blank_result()
            case = Case(
                night=good.date,
                symptom=symptom,
                good=good,
                good_result=last if last.key == blank.key else blank,
                good_was_built=last.job_id == blank.job_id and last.key != blank.key,
                bad=self._mover.move(good, self._head, [name]),
            )
            if mended:  # the culprit lies after that
                case.good, case.good_result = self._mover.move(good, mended.lock, [name]), blank
            hold = held.lock.held[name]
            case_name = case_of_hold(name, hold.commit, hold.symptom, held.lock.sources)
            open_case(self._context, case_name, case, mended.lock.date if mended else "")
