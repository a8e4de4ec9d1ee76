"""Finds what broke an image between a lock with which it was good and one with which it fails."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nightly.config.lock import Lock, commit_url
from nightly.contents.packages import changed_packages
from nightly.night.observer import Observer
from nightly.night.workspace import Workspace
from nightly.plan.model import differences
from nightly.records.notes import Symptom, Verdict
from nightly.records.record import Culprit, Result
from nightly.recover.context import Context
from nightly.recover.history import Sighting, history, symptoms
from nightly.recover.search import first_bad, to_blame
from nightly.recover.trial import AS_STORED, Afresh, Trials
from nightly.recover.upstreams import position_of
from nightly.resolve.upstream import Commit
from nightly.support.errors import UsageError, unknown
from nightly.support.files import write_atomic
from nightly.support.log import logger, only_warning

Kind = Literal["commit", "range", "release", "base", "recipe", "check", "combination", "unconfirmed"]
_UPSTREAM_KINDS = ("commit", "range", "release", "combination")


@dataclass
class Blame:
    """What a bisection found."""

    kind: Kind
    message: str
    lock: Lock  # one with which it fails
    source: str | None = None
    commit: Commit | None = None
    inputs: list[str] = field(default_factory=list)
    candidates: list[str] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)  # those that changed, if no commit is to blame
    digest: str | None = None  # of an image that fails with the good night's commits
    first_bad: dict[str, str] = field(default_factory=dict)  # for the source, and for those that pin it
    last_good: dict[str, str] = field(default_factory=dict)

    def culprit(self) -> Culprit:
        """The finding as records and reports have it."""
        found = Culprit(
            kind=self.kind, message=self.message, source=self.source, candidates=self.candidates, packages=self.packages
        )
        if self.source and self.commit:
            found.commit, found.subject = self.commit
            found.link = commit_url(self.lock.sources[self.source])
            found.revert = f'- revert: "{self.commit.id}"'  # in quotes, since YAML reads some ids as numbers
        return found


class Bisection:
    """Narrows a failure down to nights, then to an input, then to a commit."""

    def __init__(self, context: Context, trials: Trials, from_hold: bool = False) -> None:
        """`from_hold` says that the good end is no earlier night, but the bad one with an input held."""
        self._from_hold = from_hold
        self._context, self._mover, self._trials, self._symptom = context, context.mover, trials, trials.symptom

    def blame(self, nights: Sequence[Sighting]) -> Blame:
        """Finds the cause, given the nights from the last good one to the bad one."""
        blame, context = self._among_nights(nights), self._context
        old, new = nights[0].result.digest, blame.digest or nights[-1].result.digest
        if blame.kind not in _UPSTREAM_KINDS and old and new and old != new:
            with only_warning("compare the packages of the good and the bad image"):
                changes = changed_packages(context.store, self._symptom.job_id.image, old, new, context.state)
                blame.packages = [f"{change} ({change.kind})" for change in changes]
        return blame

    def _among_nights(self, nights: Sequence[Sighting]) -> Blame:
        trials, newest, then = self._trials, nights[-1].lock, nights[0].result

        @functools.cache
        def lock_of(index: int) -> Lock:
            """That night's commits, with today's patches. What its configuration did not have yet stands still."""
            night = nights[index].lock
            rewound = self._mover.rewind(newest, night, [*self._mover.sources, *newest.bases])
            return rewound.model_copy(update={"date": night.date, "time": night.time, "held": {}})

        def without_building(position: int) -> Verdict:
            lock, result = lock_of(position + 1), nights[position + 1].result
            if trials.exists(lock):
                return trials.test(lock, f"night {lock.date}")
            same = any(not found.check and found.step == self._symptom.step for found in symptoms(result))
            return "bad" if same and not self._symptom.check else "skip"

        if self._symptom.status == "regressed":
            # The image of that night, since one built today would have a slower recipe in it too.
            trials.baseline = then.reference if trials.is_kept(then) else trials.trial(lock_of(0)).reference
        if trials.test(lock_of(0), self._good_end(lock_of(0))) != "good":
            return self._good_end_fails(then, lock_of(0), AS_STORED)
        last_good, first = (position + 1 for position in first_bad(len(nights) - 1, without_building))
        good, bad = lock_of(last_good), lock_of(first)
        if trials.test(bad, f"night {bad.date}") != "bad":
            message = f"night {bad.date} does not fail that way again: the fault comes and goes, or is mended here"
            return Blame("unconfirmed", message, bad)
        trials.failing_step = trials.trial(bad).step
        blame = self._among_inputs(good, bad)
        return self._world_changed(nights[last_good].result, good, bad) or blame

    def _good_end(self, lock: Lock) -> str:
        return "the held commits" if self._from_hold else f"the commits of the good night {lock.date}"

    def _world_changed(self, then: Result, good: Lock, bad: Lock) -> Blame | None:
        """If nothing built today has passed, a download or the machine may be at fault, and not the first commit."""
        trials = self._trials
        rebuilt = tuple(key for key in trials.keys(good) if key not in trials.keys(bad))
        steps = {"checked afresh": Afresh(check=True)} if self._symptom.check else {}
        for label, afresh in (steps | {"built afresh": Afresh(keys=rebuilt)}).items():
            if not trials.witnessed_good and trials.test(good, f"{self._good_end(good)}, {label}", afresh) != "good":
                return self._good_end_fails(then, good, afresh)
        return None

    def _good_end_fails(self, then: Result, lock: Lock, afresh: Afresh) -> Blame:
        job = self._trials.work_for(lock).jobs[-1]
        if not job.build:
            why = job.error or "; ".join(lock.errors.values())
            return Blame("unconfirmed", f"{self._good_end(lock)} cannot be built now: {why}", lock)
        start = f"no upstream commit is to blame: even {self._good_end(lock)} fail now"
        digest = self._trials.trial(lock, afresh).digest
        if changes := differences(then.inputs, job.build.inputs):
            kind: Kind = "base" if all(change.startswith("base moved") for change in changes) else "recipe"
            return Blame(kind, f"{start}, and since then: {'; '.join(changes)}", lock, inputs=changes, digest=digest)
        if self._symptom.check and digest == then.digest:
            message = f"{start}, in the same image: the check or the machine has changed"
            return Blame("check", message, lock, digest=digest)
        message = f"{start}: look at what the build downloads, which no lock holds"
        return Blame("unconfirmed", message, lock, digest=digest)

    def _among_inputs(self, good: Lock, bad: Lock) -> Blame:
        move = self._mover.move
        if not (moved := self._mover.moved(good, bad, self._trials.work_for(bad).jobs)):
            return Blame("unconfirmed", f"no source or base differs between {good.date} and {bad.date}", bad)
        blamed, scaffolding = to_blame(
            moved, lambda some: self._trials.test(move(good, bad, some), f"only {', '.join(some)} moved")
        )
        start = move(good, bad, scaffolding)
        end = move(start, bad, blamed)
        if len(blamed) > 1:
            message = f"no single commit: it takes {' and '.join(blamed)} moving together"
            return Blame("combination", message, end, inputs=blamed)
        if (name := blamed[0]) in bad.bases:
            message = f"a base, not a commit: {name} moved from {good.bases[name]} to {bad.bases[name]}"
            return Blame("base", message, end, inputs=blamed)
        return self._in_source(name, start, end)

    def _in_source(self, name: str, good: Lock, bad: Lock) -> Blame:
        old, new, url = good.sources[name], bad.sources[name], self._mover.sources[name].git
        commits = self._context.upstreams.commits_between(url, old.commit, new.commit) if url and old.git else []
        if not commits:
            message = f"{name} going from {old.label} to {new.label} is to blame"
            return Blame("release", message, bad, name, inputs=[name])

        @functools.cache
        def lock_at(index: int) -> Lock:
            if index in (-1, len(commits) - 1):
                return good if index < 0 else bad
            return self._mover.at_commit(good, name, commits[index].id)

        last_good, first = first_bad(
            len(commits), lambda index: self._trials.test(lock_at(index), f"{name} {commits[index].id[:7]}")
        )
        before, after = lock_at(last_good), lock_at(first)
        blame = self._in_pins(name, before, after) or _among(name, commits[last_good + 1 : first + 1], after)
        blame.first_bad[name], blame.last_good[name] = commits[first].id, before.sources[name].commit
        return blame

    def _in_pins(self, name: str, before: Lock, after: Lock) -> Blame | None:
        """Goes on inside a pinned source, if the move of its pin is enough to fail."""
        for pinned in self._mover.with_pins(name)[1:]:
            if position_of(before, pinned) != position_of(after, pinned):
                repinned = self._mover.move(before, after, [pinned])
                if self._trials.test(repinned, f"only the pin of {pinned} moved") == "bad":
                    blame = self._in_source(pinned, before, repinned)
                    blame.message += f" (pinned by {name} {after.sources[name].short})"
                    return blame
        return None


def _among(name: str, suspects: Sequence[Commit], lock: Lock) -> Blame:
    if len(suspects) > 1:
        message = f"one of {len(suspects)} commits of {name}; all but the last cannot be tested"
        return Blame("range", message, lock, name, inputs=[name], candidates=[commit.id for commit in suspects])
    return Blame("commit", f"the first bad commit is {name} {suspects[0].id}", lock, name, suspects[0], [name])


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
            logger.warning("the newest run no longer has this failure")
        context = Context(space.store, space.state, space.planner, observer)
        trials = Trials(context, symptom)
        blame = Bisection(context, trials).blame(nights)
    lock_file = space.state_folder / "bisect" / f"{cell}.lock.json"
    write_atomic(lock_file, blame.lock.model_dump_json(indent=2) + "\n")
    return Answer(symptom, good, bad, blame, trials.builds, lock_file, trials.baseline)
