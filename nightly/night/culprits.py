"""Bisects a night's failures and holds unasked, and puts what is known of their culprits into the results.

Each bisection is a stored `Case`. All the cells and nights with the same failure arrive at the same name for it.
"""

import functools

from nightly.config.lock import Lock
from nightly.night.bisect import Bisection
from nightly.night.context import Context, CurrentRun
from nightly.night.symptoms import PastResult, fault_of_the_code, lock_behind
from nightly.night.trials import Budget, OutOfBuilds
from nightly.records import kinds
from nightly.records.kinds import Case, Symptom
from nightly.records.record import Result
from nightly.records.records import Records
from nightly.support.errors import NightlyError, logger
from nightly.support.text import fingerprint


def case_of_hold(name: str, commit: str, symptom: str, view: Lock) -> str:
    """Names the case of an input that is held at that commit. New patches may mend the culprit, so they count too."""
    patches = [patch.id for patch in view.sources[name].patches] if name in view.sources else []
    return fingerprint([symptom, name, commit, patches])


def _case_of_failure(symptom: Symptom, failed: Result, last_good: Result) -> str:
    """Names the case of a failure that nothing is held for."""
    commits = {name: source.commit for name, source in last_good.inputs.sources.items()}
    patches = [patch.id for source in failed.inputs.sources.values() for patch in source.patches]
    files = [failed.inputs.recipe.get(part) for part in ("Dockerfile", "context files")]
    return fingerprint([str(symptom), commits, patches, files])


def load_case(records: Records, name: str) -> Case | None:
    """The case as the newest night that used it has left it."""
    editions = [stored for stored in records.named(kinds.CASE) if stored.endswith(name)]
    return records.read(kinds.CASE, kinds.parse(editions[-1])[2]) if editions else None


def _save_case(records: Records, name: str, case: Case) -> None:
    records.write(kinds.CASE, f"{case.night}-{name}", case)


def open_case(context: Context, name: str, case: Case, mended_in: str = "") -> None:
    """Stores a case unless it exists, and the verdict of a failed build, which need not be made again.

    One from before the night `mended_in` was about an earlier failure.
    """
    known = load_case(context.store.records, name)
    if known and known.night > mended_in and (known.culprit or known.symptom.job_id in context.planner.offline().jobs):
        return
    if not case.symptom.check:
        Bisection(context, case.symptom).remember_failed_build(case.bad)
    _save_case(context.store.records, name, case)


def _cases_of(run: CurrentRun, result: Result, lock: Lock, *, open_new: bool = False) -> list[str]:
    """Names the cases of a result's holds, the newest last, or else that of its failure."""
    view, mover = lock.for_cell(result.cell), run.context.mover
    if result.good:
        leaders = [name for name in mover.leaders(view.held) if result.held.keys() & set(mover.with_pins(name))]
        leaders.sort(key=lambda name: view.held[name].since)
        return [case_of_hold(name, view.held[name].commit, view.held[name].symptom, view) for name in leaders]
    symptom = fault_of_the_code(result)
    good = run.last_good(result.job_id) if symptom else None
    if not (symptom and good):
        return []

    # If the last good night had holds for this very failure, their cases go on.
    earlier = []
    for name, hold in good.lock.held.items():
        case_name = case_of_hold(name, hold.commit, hold.symptom, view)
        if hold.symptom == str(symptom) and load_case(run.records, case_name):
            earlier.append(case_name)
    if earlier:
        return earlier

    good = run.withdrawn_pass(result.job_id) or good
    case_name = _case_of_failure(symptom, result, good.result)
    if open_new and (bad := lock_behind(result, run.records.runs(lock.date))):
        case = Case(night=lock.date, symptom=symptom, good=good.lock, good_result=good.result, bad=bad)
        case.bad_digest = result.digest
        open_case(run.context, case_name, case)
    return [case_name]


def bisect_open_cases(run: CurrentRun, budget: Budget) -> None:
    """Works on each open case of the run's cells that no other run has taken tonight, while the budget lasts."""
    night = run.whole_night()
    first_cell: dict[str, str] = {}
    for result in night.images:
        if result.cell in run.cells:
            for name in _cases_of(run, result, night.lock, open_new=True):
                first_cell.setdefault(name, result.cell)
    for name, cell in first_cell.items():
        case = _claim(run, name, cell)
        if not case:
            continue
        try:
            _solve(run.context, name, case, budget)
        except OutOfBuilds:
            logger.warning(
                f"the bisection of why {case.symptom} has used up tonight's `recover.builds`; "
                "the next night goes on with it, and `nightly bisect` has no such limit"
            )
        except NightlyError as error:
            why = str(error).splitlines()[0]
            logger.warning(f"could not find out why {case.symptom} ({why}); the next night goes on")


def _claim(run: CurrentRun, name: str, cell: str) -> Case | None:
    """The case, if it is open and this run is the one to work on it."""
    run.records.refresh()
    case = load_case(run.records, name)
    if case and (case.night < run.lock.date or not case.taken_by):
        case.night, case.taken_by = max(run.lock.date, case.night), cell
        _save_case(run.records, name, case)
        case = load_case(run.records, name)  # of two runs that claim at once, the later one wins
    return case if case and not case.culprit and case.taken_by in run.cells else None


def _solve(context: Context, name: str, case: Case, budget: Budget) -> None:
    cell, image = case.symptom.job_id
    context.observer.say(f"bisect: {case.symptom} in {cell}")
    bisection = Bisection(context, case.symptom, budget, from_hold=case.good.time == case.bad.time)
    bisection.built_a_good_one = case.good_was_built
    bisection.trials.leave_to_prune([])
    failed = Result(cell=cell, image=image, digest=case.bad_digest)
    blame = bisection.blame([PastResult(case.good, case.good_result), PastResult(case.bad, failed)])
    case.culprit, case.first_bad, case.last_good = blame.culprit(), blame.first_bad, blame.last_good
    _save_case(context.store.records, name, case)
    # The hold moves up to the last good commit, and is then the same case under another name.
    for source, commit in blame.last_good.items():
        _save_case(context.store.records, case_of_hold(source, commit, str(case.symptom), case.bad), case)


def name_culprits(run: CurrentRun) -> None:
    """Gives each result of the night its culprit, where that is known by now. Other runs' cells get theirs too."""
    night = run.whole_night()
    read = functools.cache(functools.partial(load_case, run.records))
    for result in night.images:
        if not result.finished:
            continue
        culprit = result.culprit
        held = {name: hold.model_copy() for name, hold in result.held.items()}
        for case in map(read, _cases_of(run, result, night.lock)):
            if not (case and case.culprit):
                continue
            if case.culprit.kind == "base" and not result.good and result.job_id != case.symptom.job_id:
                continue  # another cell may stand on another base
            culprit = case.culprit
            for name in held.keys() & case.first_bad.keys():
                held[name].culprit = case.first_bad[name]
            if result.cell in run.cells:
                logger.warning("; ".join([str(case.symptom), *culprit.lines()]))
        own = run.results.get(result.job_id, result)
        if any((known.held, known.culprit) != (held, culprit) for known in (result, own)):
            for amended in run.to_amend(result):
                amended.held, amended.culprit = held, culprit
