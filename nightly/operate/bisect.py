"""Runs `nightly bisect`."""

from dataclasses import dataclass, replace
from pathlib import Path

from nightly.attempt.model import Observer, Options
from nightly.config.lock import Lock
from nightly.night.bisect import Bisection, Blame
from nightly.night.context import REAL, Context, Outside
from nightly.night.symptoms import Question, nights_of_failure
from nightly.night.workspace import Workspace
from nightly.records.kinds import Symptom
from nightly.support.clock import now
from nightly.support.errors import UsageError, logger, unknown
from nightly.support.files import write_atomic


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


def run_bisect(space: Workspace, question: Question, observer: Observer, outside: Outside = REAL) -> Answer:
    """Finds the failure in the records, bisects it, and writes a lock that reproduces it."""
    cell = question.cell
    names = {known.name for known in space.project.cells}
    if cell not in names:
        raise UsageError("--cell: " + unknown("cell", cell, names))
    records = space.records()
    context = Context(space, replace(space.planner.offline(), lock=Lock.at(now())), Options(), observer, outside)
    symptom, nights = nights_of_failure(records, context.history, question)
    good, bad = nights[0].lock.date, nights[-1].lock.date
    with space.state.hold("fail", observer.say), context.executor.running():
        observer.say(f"bisect: {symptom} in night {bad}; night {good} was good")
        newest = space.recorded_night(None).find(symptom.job_id)
        if newest and symptom.is_absent_from(newest) and not newest.held:
            logger.warning("the newest run no longer has this failure")
        bisection = Bisection(context, symptom)
        blame = bisection.blame(nights)
    lock_file = space.state_folder / "bisect" / f"{cell}.lock.json"
    write_atomic(lock_file, blame.lock.model_dump_json(indent=2) + "\n")
    return Answer(symptom, good, bad, blame, bisection.trials.builds, lock_file, bisection.baseline)
