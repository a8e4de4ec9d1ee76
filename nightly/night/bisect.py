"""Finds what broke an image between a lock with which it was good and one with which it fails."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from nightly.attempt.model import Attempt
from nightly.config.links import commit_url, compare_url
from nightly.config.lock import Lock
from nightly.contents.packages import changed_packages
from nightly.night.context import Context
from nightly.night.mover import with_holds
from nightly.night.search import Inconsistent, first_bad, first_bad_in_rounds, to_blame
from nightly.night.symptoms import PastResult, symptoms
from nightly.night.trials import Budget, OutOfBuilds, Trials
from nightly.night.verdicts import judge
from nightly.plan.changes import differences
from nightly.plan.model import Job, PlannedCheck
from nightly.records.inputs import Inputs
from nightly.records.kinds import BISECT_SCOPE, Symptom, Trial, Verdict
from nightly.records.record import Culprit, Generation, KeyParts, Result
from nightly.resolve.lock import as_locked
from nightly.resolve.upstream import Commit
from nightly.support.errors import UsageError, only_warning
from nightly.support.text import fingerprint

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
    link: str | None = None  # to the upstream's commits between two wheels
    tests: list[str] = field(default_factory=list)  # that it broke
    others: list["Blame"] = field(default_factory=list)  # for the tests that it did not break

    def culprit(self) -> Culprit:
        """The finding as records and reports have it."""
        found = Culprit(
            kind=self.kind, message=self.message, source=self.source, candidates=self.candidates, packages=self.packages
        )
        found.link, found.tests, found.others = self.link, self.tests, [other.culprit() for other in self.others]
        if self.source and self.commit:
            found.commit, found.subject = self.commit
            found.link = commit_url(self.lock.sources[self.source])
            found.revert = f'- revert: "{self.commit.id}"'  # in quotes, since YAML reads some ids as numbers
        return found


class Redo(NamedTuple):
    """What a trial does again, although the store has it."""

    check: bool = False
    images: tuple[str, ...] = ()  # which get a new generation


_NOTHING = Redo()


class Bisection:
    """Narrows a failure down to nights, then to an input, then to a commit."""

    def __init__(
        self, context: Context, symptom: Symptom, budget: Budget | None = None, *, from_hold: bool = False
    ) -> None:
        """`from_hold` says that the good end is no earlier night, but the bad one with an input held."""
        self._context, self._mover, self._symptom, self._from_hold = context, context.mover, symptom, from_hold
        self.trials = Trials(context, budget)
        self._generations = context.generations(symptom.job_id)
        self.baseline: str | None = None  # what a benchmark is compared with
        self.built_a_good_one = False  # an image that was built today has passed
        self._failing_step: str | None = None  # a build that fails elsewhere has another fault

    def blame(self, nights: Sequence[PastResult]) -> Blame:
        """Finds the cause, given the nights from the last good one to the bad one.

        The tests that the first culprit did not break get a search of their own, which reuses the images.
        """
        first = last = self._one_blame(nights)
        while last.tests and (rest := sorted(set(self._symptom.tests) - set(last.tests))):
            self._symptom = self._symptom.model_copy(update={"tests": rest})
            try:
                last = self._one_blame(nights)
            except OutOfBuilds:
                message = "`recover.builds` did not cover a search for the other tests; `nightly bisect` has no limit"
                last = Blame("unconfirmed", message, first.lock, tests=rest)
            first.others.append(last)
        return first

    def _one_blame(self, nights: Sequence[PastResult]) -> Blame:
        blame, context = self._among_nights(nights), self._context
        old, new = nights[0].result.digest, blame.digest or nights[-1].result.digest
        if blame.kind not in _UPSTREAM_KINDS and old and new and old != new:
            with only_warning("compare the packages of the good and the bad image"):
                changes = changed_packages(context.store, self._symptom.job_id.image, old, new, context.state)
                blame.packages = [f"{change} ({change.kind})" for change in changes]
        if tests := self._symptom.tests:
            blame.tests = (blame.kind in _UPSTREAM_KINDS and self._trial(blame.lock).tests) or tests
        return blame

    def _among_nights(self, nights: Sequence[PastResult]) -> Blame:
        newest, then = nights[-1].lock, nights[0].result

        @functools.cache
        def lock_of(index: int) -> Lock:
            """That night's commits, with today's patches. What its configuration did not have yet stands still."""
            night = nights[index].lock
            lock = with_holds(self._mover.rewind(newest, night, [*self._mover.sources, *newest.bases]), {})
            lock.date, lock.time = night.date, night.time
            return lock

        def without_building(position: int) -> Verdict:
            lock, result = lock_of(position + 1), nights[position + 1].result
            if self._context.executor.preview(self._attempt(lock))[self._symptom.job_id].digest:
                return self._test(lock, f"night {lock.date}")
            same = any(not found.check and found.step == self._symptom.step for found in symptoms(result))
            return "bad" if same and not self._symptom.check else "skip"

        if self._symptom.status == "regressed":
            # The image of that night, since one built today would have a slower recipe in it too.
            is_kept = then.digest and self._context.store.images.digest(then.image, then.digest)
            self.baseline = then.reference if is_kept else self._trial(lock_of(0)).reference
        if self._test(lock_of(0), self._good_end(lock_of(0))) != "good":
            return self._good_end_fails(then, lock_of(0), _NOTHING)

        last_good, first = first_bad(len(nights) - 1, without_building)  # positions count from the second night
        good, bad = lock_of(last_good + 1), lock_of(first + 1)
        if self._test(bad, f"night {bad.date}") != "bad":
            message = f"night {bad.date} does not fail that way again: the fault comes and goes, or is mended here"
            return Blame("unconfirmed", message, bad)
        self._failing_step = self._trial(bad).step
        blame = self._among_inputs(good, bad)
        return self._world_changed(nights[last_good + 1].result, good, bad) or blame

    def _good_end(self, lock: Lock) -> str:
        return "the held commits" if self._from_hold else f"the commits of the good night {lock.date}"

    def _world_changed(self, then: Result, good: Lock, bad: Lock) -> Blame | None:
        """If nothing built today has passed, a download or the machine may be at fault, and not the first commit."""
        steps = {"checked afresh": Redo(check=True)} if self._symptom.check else {}
        pairs = zip(self._attempt(good).jobs, self._attempt(bad).jobs, strict=True)
        steps["built afresh"] = Redo(images=tuple(old.name for old, new in pairs if old.key != new.key))
        for label, redo in steps.items():
            if not self.built_a_good_one and self._test(good, f"{self._good_end(good)}, {label}", redo) != "good":
                return self._good_end_fails(then, good, redo)
        return None

    def _good_end_fails(self, then: Result, lock: Lock, redo: Redo) -> Blame:
        job = self._attempt(lock).jobs[-1]
        if not job.build:
            why = job.error or "; ".join(lock.errors.values())
            return Blame("unconfirmed", f"{self._good_end(lock)} cannot be built now: {why}", lock)
        start = f"no upstream commit is to blame: even {self._good_end(lock)} fail now"
        digest = self._trial(lock, redo).digest
        if changes := differences(then.inputs, job.build.inputs):
            kind: Kind = "base" if _only_bases_moved(then.inputs, job.build.inputs) else "recipe"
            return Blame(kind, f"{start}, and since then: {'; '.join(changes)}", lock, inputs=changes, digest=digest)
        if self._symptom.check and digest == then.digest:
            message = f"{start}, in the same image: the check or the machine has changed"
            return Blame("check", message, lock, digest=digest)
        message = f"{start}: look at what the build downloads, which no lock holds"
        return Blame("unconfirmed", message, lock, digest=digest)

    def _among_inputs(self, good: Lock, bad: Lock) -> Blame:
        move = self._mover.move
        moved = self._mover.moved(good, bad, self._attempt(bad).jobs[-1])
        if not moved:
            return Blame("unconfirmed", f"no source or base differs between {good.date} and {bad.date}", bad)
        blamed, needed = to_blame(
            moved, lambda some: self._test(move(good, bad, some), f"only {', '.join(some)} moved")
        )
        start = move(good, bad, needed)
        end = move(start, bad, blamed)
        if len(blamed) > 1:
            message = f"no single commit: it takes {' and '.join(blamed)} moving together"
            return Blame("combination", message, end, inputs=blamed)
        name = blamed[0]
        if name in bad.bases:
            message = f"a base, not a commit: {name} moved from {good.bases[name]} to {bad.bases[name]}"
            return Blame("base", message, end, inputs=blamed)
        return self._in_source(name, start, end)

    def _in_source(self, name: str, good: Lock, bad: Lock) -> Blame:
        old, new = good.sources[name], bad.sources[name]
        commits = self._steps(name, good, bad)
        labels = [commit.id if new.wheel else commit.id[:7] for commit in commits]
        if not commits:
            message = f"{name} going from {old.label} to {new.label} is to blame"
            return Blame("release", message, bad, name, inputs=[name])
        locks = {-1: good, len(commits) - 1: bad}

        def test(indexes: list[int]) -> list[Verdict]:
            locks.update({index: self._mover.at_commit(good, name, commits[index].id) for index in indexes})
            self._make_trials([locks[index] for index in indexes])
            return [self._test(locks[index], f"{name} {labels[index]}") for index in indexes]

        try:
            last_good, first = first_bad_in_rounds(len(commits), test, self.trials.width(self._attempt(bad)))
        except Inconsistent as found:
            fails, passes = labels[found.bad], labels[found.good]
            message = f"no single commit of {name} is to blame: {fails} fails, but the later {passes} passes"
            return Blame("unconfirmed", f"{message}; it broke more than once, or the fault comes and goes", bad, name)
        before, after = locks[last_good], locks[first]
        suspects = commits[last_good + 1 : first + 1]
        blame = self._in_pins(name, before, after)
        if not blame:
            blame = self._among_wheels(name, suspects, before, after) if new.wheel else _among(name, suspects, after)
        blame.first_bad[name], blame.last_good[name] = commits[first].id, before.sources[name].commit
        return blame

    def _steps(self, name: str, good: Lock, bad: Lock) -> list[Commit]:
        """What lies after the good state of a source, up to the bad one: commits, or the versions of a wheel."""
        old, new, source = good.sources[name], bad.sources[name], as_locked(self._mover.sources, bad)[name]
        if source.wheel and old.wheel and new.wheel:
            from nightly.resolve import wheels  # its libraries are slow to import

            return [Commit(version, "") for version in wheels.versions_between(source, old, new)]
        return (
            self._context.outside.commits_between(source.git, old.commit, new.commit) if source.git and old.git else []
        )

    def _among_wheels(self, name: str, suspects: Sequence[Commit], before: Lock, after: Lock) -> Blame:
        old, new = before.sources[name], after.sources[name]
        message = f"{name} broke with the wheel {new.label}, after {old.label}"
        if old.upstream_commit and new.upstream_commit:
            message += f" (commits {old.upstream_commit[:7]}..{new.upstream_commit[:7]})"
        for other in self._mover.with_pins(name)[1:]:
            if after.position(other) not in (None, before.position(other)):
                message += f", and {other} {after.sources[other].label} came with it"
        if untested := [suspect.id for suspect in suspects[:-1]]:
            message += "; the versions between them cannot be tested"
        return Blame("release", message, after, name, inputs=[name], candidates=untested, link=compare_url(old, new))

    def _in_pins(self, name: str, before: Lock, after: Lock) -> Blame | None:
        """Goes on inside a pinned source, if the move of its pin is enough to fail."""
        from nightly.resolve import wheels

        for pinned in self._mover.with_pins(name)[1:]:
            if before.position(pinned) != after.position(pinned):
                repinned = self._mover.move(before, after, [pinned])
                together = [repinned.sources[one] for one in self._mover.with_pins(name) if one in repinned.sources]
                if wheels.fit(together) and self._test(repinned, f"only the pin of {pinned} moved") == "bad":
                    blame = self._in_source(pinned, before, repinned)
                    if after.sources[name].git:
                        blame.message += f" (pinned by {name} {after.sources[name].short})"
                    return blame
        return None

    def _test(self, lock: Lock, label: str, redo: Redo = _NOTHING) -> Verdict:
        """Tries a lock and says so. A build that fails at another step cannot be tested."""
        trial = self._trial(lock, redo)
        self.built_a_good_one |= trial.verdict == "good" and trial.witnessed
        elsewhere = trial.verdict == "bad" and self._failing_step not in (None, trial.step)
        verdict = "skip" if elsewhere else trial.verdict
        self._context.observer.say(f"bisect: {label}: {'cannot be tested' if verdict == 'skip' else verdict}")
        return verdict

    def _trial(self, lock: Lock, redo: Redo = _NOTHING) -> Trial:
        """The verdict of a lock: remembered, or by building and checking it. One that has no build is skipped."""
        [name] = self._make_trials([lock], redo)
        return self.trials.known.get(name, Trial(verdict="skip"))

    def _make_trials(self, locks: Sequence[Lock], redo: Redo = _NOTHING) -> list[str]:
        """Makes the new ones side by side, as many as the budget covers, and returns the names of all."""
        attempts = {}
        for lock in locks:
            attempt = self._attempt(lock, redo)
            attempts[self._trial_name(attempt.jobs[-1], redo)] = attempt
        self.trials.make(attempts, functools.partial(judge, self._symptom))
        return list(attempts)

    def remember_failed_build(self, lock: Lock) -> None:
        """Stores the verdict that a night has already paid for."""
        name = self._trial_name(self._attempt(lock).jobs[-1], _NOTHING)
        self.trials.remember(name, Trial(verdict="bad", step=self._symptom.step))

    def _trial_name(self, job: Job, redo: Redo) -> str:
        definitions = [check.definition for check in job.checks]
        return fingerprint([job.key, definitions, self.baseline, self._symptom.seen, redo])

    def _attempt(self, lock: Lock, redo: Redo = _NOTHING) -> Attempt:
        """The image, after those that it needs, with only the check in question."""
        symptom = self._symptom
        if symptom.job_id not in self._context.plan.jobs:
            raise UsageError(f"the configuration no longer has {symptom.job_id.image} in {symptom.job_id.cell}")
        afresh = Generation(name=f"g{lock.date}f{fingerprint(symptom.seen, 8)}", night=lock.date)
        inputs = Inputs(lock, {**self._generations, **dict.fromkeys(redo.images, afresh)})
        attempt = self._context.attempt(inputs, [symptom.job_id], "bisect", lambda job: self._checks_of(job, redo))
        return replace(attempt, scope=BISECT_SCOPE, against=self.baseline)

    def _checks_of(self, job: Job, redo: Redo) -> list[PlannedCheck]:
        symptom = self._symptom
        if not (job.build and job.id == symptom.job_id and symptom.check):
            return []
        for check in job.checks:
            if (check.name, check.is_benchmark) == (symptom.check, symptom.is_benchmark):
                required = replace(check, spec=check.spec.as_required()).only(symptom.tests)
                return [required.varied(symptom.seen) if redo.check else required]
        raise UsageError(f"the configuration no longer has {symptom.check} for {job.name}")


def _only_bases_moved(old: KeyParts, new: KeyParts) -> bool:
    common = old.sources.keys() & new.sources.keys()
    same_sources = all(old.sources[name].content_id == new.sources[name].content_id for name in common)
    return old.bases != new.bases and old.recipe == new.recipe and same_sources


def _among(name: str, suspects: Sequence[Commit], lock: Lock) -> Blame:
    if len(suspects) > 1:
        message = f"one of {len(suspects)} commits of {name}; all but the last cannot be tested"
        return Blame("range", message, lock, name, inputs=[name], candidates=[commit.id for commit in suspects])
    return Blame("commit", f"the first bad commit is {name} {suspects[0].id}", lock, name, suspects[0], [name])
