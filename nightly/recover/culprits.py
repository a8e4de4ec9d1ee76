"""Bisects a night's failures and holds unasked, and puts what is known of their culprits into the results."""

import functools
from collections.abc import Iterator

from nightly.config.lock import Hold, Lock
from nightly.records import kinds
from nightly.records.notes import Case, Symptom, Trial
from nightly.records.record import Culprit, Result
from nightly.records.records import Records
from nightly.recover.bisect import Bisection
from nightly.recover.context import Budget, Context, OutOfBuilds
from nightly.recover.history import LastGoods, Sighting, fault_of_the_code, lock_behind, without_error
from nightly.recover.tonight import Tonight
from nightly.recover.trial import Trials
from nightly.support.errors import NightlyError
from nightly.support.log import logger
from nightly.support.text import fingerprint


def ends_of(case: Case) -> list[Sighting]:
    """The good end and the bad one."""
    failed = Result(cell=case.symptom.job_id.cell, image=case.symptom.job_id.image, digest=case.bad_digest)
    return [Sighting(case.good, case.good_result), Sighting(case.bad, failed)]


def of_hold(name: str, hold: Hold, view: Lock) -> str:
    """Names the case of a hold."""
    return of_input(name, hold.commit, without_error(hold.reason), view)


def of_input(name: str, commit: str, symptom: str, view: Lock) -> str:
    """Names the case of an input that is held at that commit. New patches may mend the culprit, so they count too."""
    patches = [patch.id for patch in view.sources[name].patches] if name in view.sources else []
    return fingerprint([symptom, name, commit, patches])


def of_failure(symptom: Symptom, failed: Result, last_good: Result) -> str:
    """Names the case of a failure that nothing is held for."""
    commits = {name: source.commit for name, source in last_good.inputs.sources.items()}
    patches = [patch.id for source in failed.inputs.sources.values() for patch in source.patches]
    files = [failed.inputs.recipe.get(part) for part in ("Dockerfile", "context files")]
    return fingerprint([str(symptom), commits, patches, files])


def of_earlier_holds(symptom: Symptom, good: Lock, view: Lock) -> Iterator[str]:
    """Names the cases of the holds that the last good night had for this very failure."""
    return (of_hold(name, hold, view) for name, hold in good.held.items() if without_error(hold.reason) == str(symptom))


def load(records: Records, name: str) -> Case | None:
    """The case as the newest night that used it has left it."""
    editions = [stored for stored in records.named(kinds.CASE) if stored.endswith(name)]
    return records.read(kinds.CASE, kinds.parse(editions[-1])[2]) if editions else None


def save(records: Records, name: str, case: Case) -> None:
    """Stores a case under its night."""
    records.write(kinds.CASE, f"{case.night}-{name}", case)


def open_case(context: Context, name: str, case: Case) -> None:
    """Stores a case unless it exists, and the verdict of a failed build, which need not be made again."""
    records = context.store.records
    known = load(records, name)
    if known and (known.culprit or known.symptom.job_id in context.planner.offline().jobs):
        return
    if not case.symptom.check:
        Trials(context, case.symptom).remember(case.bad, Trial(verdict="bad", step=case.symptom.step))
    save(records, name, case)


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
                    logger.warning(
                        f"the bisection of why {case.symptom} has used up tonight's `recover.builds`; "
                        "the next night goes on with it, and `nightly bisect` has no such limit"
                    )
                except NightlyError as error:
                    why = str(error).splitlines()[0]
                    logger.warning(f"could not find out why {case.symptom} ({why}); the next night goes on")

    def name(self) -> None:
        """Gives each result of the night its culprit, where that is known by now. Other runs' cells get theirs too."""
        night = self._tonight.whole_night()
        read = functools.cache(functools.partial(load, self._records))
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
                        logger.warning(f"{case.symptom}: {_in_words(culprit)}")
            own = self._tonight.results.get(result.job_id, result)
            if any((known.held, known.culprit) != (held, culprit) for known in (result, own)):
                self._tonight.add_to(result, culprit=culprit, held=held)

    def _cases_of(self, result: Result, lock: Lock, opening: bool = False) -> list[str]:
        """Names the cases of a result's holds, the newest last, or else that of its failure."""
        view, mover = lock.for_cell(result.cell), self._context.mover
        if result.good:
            leaders = [name for name in mover.leaders(view.held) if result.held.keys() & set(mover.with_pins(name))]
            leaders.sort(key=lambda name: view.held[name].since)
            return [of_hold(name, view.held[name], view) for name in leaders]
        if not (symptom := fault_of_the_code(result)) or not (good := self._last_goods.find(result.job_id)):
            return []
        if earlier := [n for n in of_earlier_holds(symptom, good.lock, view) if load(self._records, n)]:
            return earlier
        name = of_failure(symptom, result, good.result)
        if opening and (bad := lock_behind(result, self._runs(lock.date))):
            case = Case(night=lock.date, symptom=symptom, good=good.lock, good_result=good.result, bad=bad)
            open_case(self._context, name, case.model_copy(update={"bad_digest": result.digest}))
        return [name]

    def _claim(self, name: str, cell: str) -> Case | None:
        """The case, if it is open and this run is the one to work on it."""
        self._records.refresh()
        date, case = self._tonight.lock.date, load(self._records, name)
        if case and (case.night < date or not case.taken_by):
            save(self._records, name, case.model_copy(update={"night": max(date, case.night), "taken_by": cell}))
            case = load(self._records, name)  # of two runs that claim at once, the later one wins
        return case if case and not case.culprit and case.taken_by in self._tonight.cells else None

    def _solve(self, name: str, case: Case, budget: Budget) -> None:
        context = self._context
        context.observer.say(f"bisect: {case.symptom} in {case.symptom.job_id.cell}")
        context.leave_to_prune([])
        trials = Trials(context, case.symptom, budget.spend)
        trials.witnessed_good = case.good_was_built
        blame = Bisection(context, trials, from_hold=case.good.time == case.bad.time).blame(ends_of(case))
        case.culprit, case.first_bad, case.last_good = blame.culprit(), blame.first_bad, blame.last_good
        save(self._records, name, case)
        # The hold moves up to the last good commit, and is then the same case under another name.
        for source, commit in blame.last_good.items():
            save(self._records, of_input(source, commit, str(case.symptom), case.bad), case)


def _in_words(culprit: Culprit) -> str:
    words = culprit.message + (f" ({culprit.subject})" if culprit.subject else "")
    words += f", {culprit.link}" if culprit.link else ""
    words += f"; these packages changed: {', '.join(culprit.packages)}" if culprit.packages else ""
    advice = f"; to carry on past it, add to the patches of {culprit.source}: {culprit.revert}"
    return words + (advice if culprit.revert else "")
