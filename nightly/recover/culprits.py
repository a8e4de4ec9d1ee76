"""Bisects a night's failures and holds unasked, and puts what is known of their culprits into the results."""

import functools

from nightly.config.lock import Lock
from nightly.recover import cases
from nightly.recover.bisect import Bisection
from nightly.recover.budget import Budget, OutOfBuilds
from nightly.recover.cases import Case
from nightly.recover.context import Context
from nightly.recover.history import LastGoods, lock_behind
from nightly.recover.symptom import fault_of_the_code
from nightly.recover.tonight import Tonight
from nightly.recover.trial import Trials
from nightly.store.record import Culprit, Result
from nightly.support.errors import NightlyError


class Culprits:
    """The cases of one run's cells."""

    def __init__(self, context: Context, tonight: Tonight) -> None:
        self._context, self._tonight, self._records = context, tonight, context.store.records
        self._last_goods = LastGoods(self._records, tonight.lock)
        self._runs = functools.cache(self._records.runs)

    def bisect(self, budget: Budget) -> None:
        """Works on each open case that no other run has taken tonight, for as long as the budget lasts."""
        night = self._tonight.whole_night()
        cells: dict[str, str] = {}
        for result in (result for result in night.images if result.cell in self._tonight.cells):
            for name in self._cases_of(result, night.lock, opening=True):
                cells.setdefault(name, result.cell)
        for name, cell in cells.items():
            if case := self._claim(name, cell):
                try:
                    self._solve(name, case, budget)
                except OutOfBuilds:
                    self._tonight.warn(
                        f"the bisection of why {case.symptom} has used up tonight's `recover.builds`; "
                        "the next night goes on with it, and `nightly bisect` has no such limit"
                    )
                except NightlyError as error:
                    why = str(error).splitlines()[0]
                    self._tonight.warn(f"could not find out why {case.symptom} ({why}); the next night goes on")

    def name(self) -> None:
        """Gives each result of the night its culprit, where that is known by now. Other runs' cells get theirs too."""
        night = self._tonight.whole_night()
        read = functools.cache(functools.partial(cases.load, self._records))
        for result in (result for result in night.images if result.finished):
            held, culprit = dict(result.held), result.culprit
            for case in filter(None, map(read, self._cases_of(result, night.lock))):
                # Another cell may stand on another base.
                applies = result.good or result.job_id == case.symptom.job_id
                if case.culprit and (applies or case.culprit.kind != "base"):
                    culprit = case.culprit
                    for name in held.keys() & case.first_bad.keys():
                        held[name] = held[name].model_copy(update={"culprit": case.first_bad[name]})
                    if result.cell in self._tonight.cells:
                        self._tonight.warn(f"{case.symptom}: {_in_words(culprit)}")
            own = self._tonight.results.get(result.job_id, result)
            if any((known.held, known.culprit) != (held, culprit) for known in (result, own)):
                self._tonight.add_to(result, culprit=culprit, held=held)

    def _cases_of(self, result: Result, lock: Lock, opening: bool = False) -> list[str]:
        """Names the cases of a result's holds, the newest last, or else that of its failure."""
        view, mover = lock.for_cell(result.cell), self._context.mover
        if result.good:
            leaders = [name for name in mover.leaders(view.held) if result.held.keys() & set(mover.with_pins(name))]
            leaders.sort(key=lambda name: view.held[name].since)
            return [cases.of_hold(name, view.held[name], view) for name in leaders]
        if not (symptom := fault_of_the_code(result)) or not (good := self._last_goods.find(result.job_id)):
            return []
        if earlier := [n for n in cases.of_earlier_holds(symptom, good.lock, view) if cases.load(self._records, n)]:
            return earlier
        name = cases.of_failure(symptom, result, good.result)
        if opening and (bad := lock_behind(result, self._runs(lock.date))):
            case = Case(night=lock.date, symptom=symptom, good=good.lock, good_result=good.result, bad=bad)
            cases.open_case(self._context, name, case.model_copy(update={"bad_digest": result.digest}))
        return [name]

    def _claim(self, name: str, cell: str) -> Case | None:
        """The case, if it is open and this run is the one to work on it."""
        self._records.refresh()
        date, case = self._tonight.lock.date, cases.load(self._records, name)
        if case and (case.night < date or not case.taken_by):
            cases.save(self._records, name, case.model_copy(update={"night": max(date, case.night), "taken_by": cell}))
            case = cases.load(self._records, name)  # of two runs that claim at once, the later one wins
        return case if case and not case.culprit and case.taken_by in self._tonight.cells else None

    def _solve(self, name: str, case: Case, budget: Budget) -> None:
        context = self._context
        context.observer.say(f"bisect: {case.symptom} in {case.symptom.job_id.cell}")
        context.leave_to_prune([])
        trials = Trials(context, case.symptom, budget.spend)
        trials.witnessed_good = case.good_was_built
        blame = Bisection(context, trials, from_hold=case.good.time == case.bad.time).blame(case.ends())
        case.culprit, case.first_bad, case.last_good = blame.culprit(), blame.first_bad, blame.last_good
        cases.save(self._records, name, case)
        # The hold moves up to the last good commit, and is then the same case under another name.
        for source, commit in blame.last_good.items():
            cases.save(self._records, cases.of_input(source, commit, str(case.symptom), case.bad), case)


def _in_words(culprit: Culprit) -> str:
    words = culprit.message + (f" ({culprit.subject})" if culprit.subject else "")
    words += f", {culprit.link}" if culprit.link else ""
    words += f"; these packages changed: {', '.join(culprit.packages)}" if culprit.packages else ""
    advice = f"; to carry on past it, add to the patches of {culprit.source}: {culprit.revert}"
    return words + (advice if culprit.revert else "")
