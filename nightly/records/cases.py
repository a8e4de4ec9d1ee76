"""What is worked out for output, and stored in no result: who broke an image, and which images are ahead of a hold."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from nightly.config.lock import Hold, LockedSource
from nightly.records.kinds import Case
from nightly.records.record import Result
from nightly.support.text import fingerprint


def case_of_hold(name: str, commit: str, symptom: str, sources: Mapping[str, LockedSource]) -> str:
    """Names the case of an input that is held at that commit. New patches may mend the culprit, so they count too."""
    patches = [patch.id for patch in sources[name].patches] if name in sources else []
    return fingerprint([symptom, name, commit, patches])


def cases_of(result: Result) -> list[str]:
    """Names the cases of a result's holds, the newest last, or else those of its failure."""
    if not result.good:
        return result.cases
    holds = sorted(result.held.items(), key=lambda item: item[1].since)
    return [case_of_hold(name, hold.commit, hold.symptom, result.inputs.sources) for name, hold in holds]


def explained(results: Sequence[Result], read_case: Callable[[str], Case | None]) -> list[Result]:
    """The results, each with its culprit and with `ahead` in its holds."""
    passed = defaultdict(list)
    for result in results:
        if result.good:
            passed[result.cell].append(result)
    return [_explained(result, passed[result.cell], read_case) for result in results]


def _explained(result: Result, passed: Sequence[Result], read_case: Callable[[str], Case | None]) -> Result:
    result = result.model_copy()
    result.held = {name: _with_images_ahead(name, hold, passed) for name, hold in result.held.items()}
    for case in filter(None, map(read_case, cases_of(result))):
        if not case.culprit:
            continue
        if case.culprit.kind == "base" and not result.good and result.job_id != case.symptom.job_id:
            continue  # another cell may stand on another base
        result.culprit = case.culprit
        for name in result.held.keys() & case.first_bad.keys():
            result.held[name].culprit = case.first_bad[name]
    return result


def _with_images_ahead(name: str, hold: Hold, passed: Sequence[Result]) -> Hold:
    users = [other for other in passed if name in {*other.inputs.sources, *(other.locked_bases or ())}]
    return hold.model_copy(update={"ahead": sorted(other.image for other in users if name not in other.held)})
