"""Bisects a night's failures and holds unasked.

Each bisection is a stored `Case`. All the cells and nights with the same failure arrive at the same name for it, by
which readers find its culprit.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from nightly.config.lock import Lock
from nightly.night.bisect import Bisection
from nightly.night.context import Context
from nightly.night.mover import with_holds
from nightly.night.symptoms import PastResult, fault_of_the_code
from nightly.night.trials import Budget, OutOfBuilds
from nightly.records import kinds
from nightly.records.cases import case_of_hold, cases_of
from nightly.records.inputs import built_from
from nightly.records.kinds import Case, Symptom
from nightly.records.record import JobId, LastGood, Result
from nightly.support.errors import NightlyError, logger
from nightly.support.text import fingerprint


class GoodEnd(NamedTuple):
    """A job's last good result and its lock."""

    lock: Lock
    result: Result
    mended: PastResult | None  # a later pass that ended its holds, and was then rolled back


def good_end(context: Context, job_id: JobId) -> GoodEnd | None:
    """What a failing job can go back to. None if it has no current image, or only a later one."""
    good = context.history.current(job_id)
    if not good or good.time >= context.plan.lock.time:
        return None
    pause = context.history.pauses.get(job_id.cell)
    for left in pause.left if pause and good.result.held else ():
        if left.result.job_id == job_id and left.time > good.time and not left.result.held:
            # The holds had ended, and a rollback does not revive them.
            return GoodEnd(
                with_holds(_lock_of(context, good), {}), good.result, PastResult(_lock_of(context, left), left.result)
            )
    return GoodEnd(_lock_of(context, good), good.result, None)


def _lock_of(context: Context, good: LastGood) -> Lock:
    return built_from(good.result, context.store.records.read(kinds.LOCK, good.date) or Lock.at(good.time))


def open_case(context: Context, name: str, case: Case, mended_in: str = "") -> None:
    """Stores a case unless it exists, and the verdict of a failed build, which need not be made again.

    One from before the night `mended_in` was about an earlier failure. One that is solved is opened again when
    further tests fail.
    """
    known = context.store.records.case(name)
    if known and known.night > mended_in and (known.culprit or known.symptom.job_id in context.plan.jobs):
        has_broken_more = known.culprit and not set(case.symptom.tests) <= set(known.symptom.tests)
        if not has_broken_more:
            return
    if not case.symptom.check:
        Bisection(context, case.symptom).remember_failed_build(case.bad)
    context.store.records.save_case(name, case)


def cases_of_failure(context: Context, failed: Result, lock: Lock) -> list[str]:
    """Names the cases of a failure that nothing is held for, and opens one if there is none."""
    symptom = fault_of_the_code(failed)
    good = good_end(context, failed.job_id) if symptom else None
    if not (symptom and good):
        return []
    # If the last good night had holds for this very failure, their cases go on.
    holds = [(name, hold) for name, hold in good.lock.held.items() if hold.symptom == str(symptom)]
    names = [case_of_hold(name, hold.commit, hold.symptom, lock.sources) for name, hold in holds]
    if earlier := list(filter(context.store.records.case, names)):
        return earlier
    start = good.mended or PastResult(good.lock, good.result)
    name = _case_of_failure(symptom, failed, start.result)
    case = Case(night=context.date, symptom=symptom, good=start.lock, good_result=start.result, bad=lock)
    case.bad_digest = failed.digest
    open_case(context, name, case)
    return [name]


def _case_of_failure(symptom: Symptom, failed: Result, last_good: Result) -> str:
    commits = {name: source.commit for name, source in last_good.inputs.sources.items()}
    patches = [patch.id for source in failed.inputs.sources.values() for patch in source.patches]
    files = [failed.inputs.recipe.get(part) for part in ("Dockerfile", "context files")]
    return fingerprint([str(symptom), commits, patches, files])


def bisect_open_cases(context: Context, results: Iterable[Result], budget: Budget) -> None:
    """Works on each open case of these results that no other run has taken tonight, while the budget lasts."""
    cells: dict[str, list[str]] = {}
    for result in results:
        for name in cases_of(result):
            cells.setdefault(name, []).append(result.cell)
    for name, own in cells.items():
        case = _claim(context, name, own)
        if not case:
            continue
        try:
            _solve(context, name, case, budget)
        except OutOfBuilds:
            logger.warning(
                f"the bisection of why {case.symptom} has used up tonight's `recover.builds`; "
                "the next night goes on with it, and `nightly bisect` has no such limit"
            )
        except NightlyError as error:
            why = str(error).splitlines()[0]
            logger.warning(f"could not find out why {case.symptom} ({why}); the next night goes on")


def _claim(context: Context, name: str, cells: Collection[str]) -> Case | None:
    """Takes the case for tonight, and gives it if it is open and no other run has taken it."""
    records = context.store.records
    records.refresh()
    case = records.case(name)
    if case and (case.night < context.date or not case.taken_by):
        case.night, case.taken_by = max(context.date, case.night), min(cells)
        records.save_case(name, case)
        case = records.case(name)  # of two runs that claim at once, the later one wins
    if case and case.culprit:
        _tell(case)
    return case if case and not case.culprit and case.taken_by in cells else None


def _solve(context: Context, name: str, case: Case, budget: Budget) -> None:
    cell, image = case.symptom.job_id
    context.observer.say(f"bisect: {case.symptom} in {cell}")
    bisection = Bisection(context, case.symptom, budget, from_hold=case.good.time == case.bad.time)
    bisection.built_a_good_one = case.good_was_built
    failed = Result(cell=cell, image=image, digest=case.bad_digest)
    blame = bisection.blame([PastResult(case.good, case.good_result), PastResult(case.bad, failed)])
    case.culprit, case.first_bad, case.last_good = blame.culprit(), blame.first_bad, blame.last_good
    context.store.records.save_case(name, case)
    # The hold moves up to the last good commit, and is then the same case under another name.
    for source, commit in blame.last_good.items():
        context.store.records.save_case(case_of_hold(source, commit, str(case.symptom), case.bad.sources), case)
    _tell(case)


def _tell(case: Case) -> None:
    assert case.culprit
    logger.warning("; ".join([str(case.symptom), *case.culprit.lines()]))
