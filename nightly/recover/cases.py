"""A case is one failure that the nights bisect by themselves. Cells and nights with that failure share it."""

from collections.abc import Iterator

from nightly.config.lock import Hold, Lock, Versioned
from nightly.recover.context import Context
from nightly.recover.history import Sighting
from nightly.recover.symptom import Symptom, without_error
from nightly.recover.trial import Trial, Trials
from nightly.store.record import Culprit, Result
from nightly.store.records import Records
from nightly.support.text import fingerprint


class Case(Versioned):
    """The two ends of a bisection, which stay as they are from night to night, and in the end its finding."""

    night: str  # each night that uses a case stores it anew, so that prune can drop it with the nights
    symptom: Symptom
    good: Lock
    good_result: Result
    good_was_built: bool = False  # in the night of the failure, which clears what the build downloads
    bad: Lock
    bad_digest: str | None = None
    taken_by: str | None = None  # the cell whose run bisects in that night
    culprit: Culprit | None = None
    first_bad: dict[str, str] = {}  # the commit of each source
    last_good: dict[str, str] = {}

    def ends(self) -> list[Sighting]:
        """The good end and the bad one."""
        failed = Result(cell=self.symptom.job_id.cell, image=self.symptom.job_id.image, digest=self.bad_digest)
        return [Sighting(self.good, self.good_result), Sighting(self.bad, failed)]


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
    editions = [stored for stored in records.named("case-") if stored.endswith(name)]
    return records.read(Case, editions[-1]) if editions else None


def save(records: Records, name: str, case: Case) -> None:
    """Stores a case under its night."""
    records.write(f"case-{case.night}-{name}", case)


def open_case(context: Context, name: str, case: Case) -> None:
    """Stores a case unless it exists, and the verdict of a failed build, which need not be made again."""
    records = context.store.records
    known = load(records, name)
    if known and (known.culprit or known.symptom.job_id in context.planner.offline().jobs):
        return
    if not case.symptom.check:
        Trials(context, case.symptom).remember(case.bad, Trial(verdict="bad", step=case.symptom.step))
    save(records, name, case)
