"""Runs `nightly bisect`."""

from dataclasses import dataclass
from pathlib import Path

from nightly.night.observer import Observer
from nightly.night.workspace import Workspace
from nightly.recover.bisect import Bisection, Blame
from nightly.recover.context import Context
from nightly.recover.history import history
from nightly.recover.symptom import Symptom
from nightly.recover.trial import Trials
from nightly.support.errors import UsageError, unknown
from nightly.support.files import write_atomic


@dataclass(frozen=True)
class Question:
    """Which failure to bisect. What is left out is taken from the cell's newest failure."""

    cell: str
    image: str | None = None
    check: str | None = None
    bad_night: str | None = None
    good_night: str | None = None


@dataclass(frozen=True)
class Answer:
    """What was found, and what it takes to see the failure again."""

    symptom: Symptom
    good_night: str
    bad_night: str
    blame: Blame
    builds: int
    lock_file: Path  # with which the image fails
    baseline: str | None  # that a benchmark was compared with


def run_bisect(space: Workspace, question: Question, observer: Observer) -> Answer:
    """Finds the failure in the records, bisects it, and writes a lock that reproduces it."""
    cell = question.cell
    if cell not in (names := {known.name for known in space.project.cells}):
        raise UsageError("--cell: " + unknown("cell", cell, names))
    space.dates()
    symptom, nights = history(
        space.store.records, cell, question.image, question.check, question.bad_night, question.good_night
    )
    good, bad = nights[0].lock.date, nights[-1].lock.date
    with space.state.hold("fail", observer.say):
        observer.say(f"bisect: {symptom} in night {bad}; night {good} was good")
        newest = space.recorded_night(None).find(symptom.job_id)
        if newest and symptom.is_absent_from(newest) and not newest.held:
            observer.warn("the newest run no longer has this failure")
        context = Context(space.store, space.state, space.planner, observer)
        trials = Trials(context, symptom)
        blame = Bisection(context, trials).blame(nights)
    lock_file = space.state_folder / "bisect" / f"{cell}.lock.json"
    write_atomic(lock_file, blame.lock.model_dump_json(indent=2) + "\n")
    return Answer(symptom, good, bad, blame, trials.builds, lock_file, trials.baseline)
