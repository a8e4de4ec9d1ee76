"""Finds what broke a cell between its last good night and a bad one."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nightly.config.lock import Lock
from nightly.plan.planner import Planner
from nightly.plan.reasons import differences
from nightly.recover.search import Verdict, first_bad, to_blame
from nightly.recover.trial import NOT_THE_CODE, Symptom, Trials, position
from nightly.resolve.lock import with_sources
from nightly.resolve.upstream import Commit, commits_between
from nightly.store.record import Result
from nightly.store.records import Records
from nightly.support.errors import UsageError

Kind = Literal["commit", "range", "release", "base", "recipe", "check", "combination", "unconfirmed"]


class Sighting(NamedTuple):
    """One run's result for the image, with that run's lock."""

    lock: Lock
    result: Result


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


def _sightings(records: Records, cell: str) -> Iterator[list[Sighting]]:
    """The cell's finished results, run by run, newest first."""
    for date in reversed(records.dates()):
        for run in sorted(records.runs(date), key=lambda run: run.updated, reverse=True):
            yield [Sighting(run.lock, result) for result in run.images if result.cell == cell and result.finished]


def _symptoms(result: Result) -> Iterator[Symptom]:
    seen = str(result.finished)
    if result.failure and result.failure.cause not in NOT_THE_CODE and result.key and not result.digest:
        yield Symptom(result.job_id, seen=seen)
    for is_benchmark, outcomes in ((False, result.checks), (True, result.benchmarks)):
        for outcome in sorted(outcomes, key=lambda outcome: not outcome.rejects):
            if outcome.status in ("failed", "regressed"):
                yield Symptom(result.job_id, outcome.name, is_benchmark, outcome.status, seen)


def history(
    records: Records, cell: str, image: str | None, check: str | None, bad_date: str | None, good_date: str | None
) -> tuple[Symptom, list[Sighting]]:
    """The newest failure, and what the records know of that image from its last good night up to then."""
    for date in filter(None, (bad_date, good_date)):
        records.lock(date)
    runs = _sightings(records, cell)
    failures = (
        (symptom, seen)
        for run in runs
        for seen in sorted(run, key=lambda seen: seen.result.good)
        for symptom in _symptoms(seen.result)
        if bad_date in (None, seen.lock.date) and image in (None, seen.result.image) and check in (None, symptom.check)
    )
    symptom, bad = next(failures, (None, None))
    if not (symptom and bad):
        raise UsageError(f"nothing to bisect: the records show no such failure in {cell} that code could cause")
    found = [bad]
    for seen in (seen for run in runs for seen in run if seen.result.job_id == symptom.job_id):
        found.insert(0, seen)
        outcome = symptom.outcome(seen.result)
        passed = seen.result.good and (not outcome or outcome.status in ("passed", "skipped"))
        if seen.lock.date == good_date or (not good_date and (passed if symptom.check else seen.result.digest)):
            return symptom, found
    raise UsageError(f"{symptom.job_id.image} in {cell} has no good night before {bad.lock.date} to start from")


class Bisection:
    """Narrows a failure down to nights, then to an input, then to a commit."""

    def __init__(self, planner: Planner, trials: Trials, symptom: Symptom) -> None:
        self._sources = planner.project.config.sources
        self._trials, self._symptom = trials, symptom

    def blame(self, nights: Sequence[Sighting]) -> Blame:
        """Finds the cause, given the nights from the last good one to the bad one."""
        trials = self._trials
        # What the older nights' configuration did not have yet stands still.
        newest = nights[-1].lock
        locks = [
            lock.model_copy(update={"sources": newest.sources | lock.sources, "bases": newest.bases | lock.bases})
            for lock, _ in nights
        ]
        then = nights[0].result
        if self._symptom.status == "regressed":
            # The image of that night, since one built today would have a slower recipe in it too.
            trials.baseline = then.reference if trials.is_kept(then) else trials.trial(locks[0]).reference
        if trials.test(locks[0], f"night {locks[0].date}") != "good":
            return self._good_end_fails(then, locks[0])

        def without_building(index: int) -> Verdict:
            lock, result = locks[index + 1], nights[index + 1].result
            if trials.exists(lock):
                return trials.test(lock, f"night {lock.date}")
            same = any(_symptoms(result)) and position(result.failure) == position(nights[-1].result.failure)
            return "bad" if same and not self._symptom.check else "skip"

        good, bad = (locks[index + 1] for index in first_bad(len(locks) - 1, without_building))
        if trials.test(bad, f"night {bad.date}") != "bad":
            message = f"night {bad.date} does not fail that way again: the fault comes and goes, or is mended here"
            return Blame("unconfirmed", message, bad)
        trials.failing_step = trials.trial(bad).step
        blame = self._among_inputs(good, bad)
        # If nothing has passed today, the world may have changed, and the first commit would take the blame for it.
        if not trials.witnessed_good and trials.test(good, f"night {good.date}, afresh", afresh=True) != "good":
            return self._good_end_fails(nights[locks.index(good)].result, good)
        return blame

    def _good_end_fails(self, then: Result, lock: Lock) -> Blame:
        build = self._trials.work_for(lock).jobs[-1].build
        changes = differences(then.inputs, build.inputs) if build else []
        start = f"no upstream commit is to blame: even the commits of the good night {lock.date} fail now"
        if changes:
            kind: Kind = "base" if all(change.startswith("base moved") for change in changes) else "recipe"
            return Blame(kind, f"{start}, and since then: {'; '.join(changes)}", lock, inputs=changes)
        if self._symptom.check:
            return Blame("check", f"{start}, in the same image: the check or the machine has changed", lock)
        return Blame("unconfirmed", f"{start}: look at what the build downloads, which no lock holds", lock)

    def _followers(self, name: str) -> list[str]:
        """The sources whose pins lie in this one, directly or not."""
        pinned = [
            other for other, source in self._sources.items() if source.pinned_by and source.pinned_by.source == name
        ]
        return [follower for other in pinned for follower in (other, *self._followers(other))]

    def _moved(self, good: Lock, bad: Lock) -> list[str]:
        builds = [job.build for job in self._trials.work_for(bad).jobs if job.build]
        used = {name for build in builds for name in build.inputs.sources}
        digests = {digest for build in builds for digest in build.inputs.bases.values()}
        changed = [name for name in self._sources if good.sources.get(name) != bad.sources.get(name)]
        following = {follower for name in changed for follower in self._followers(name)}
        sources = [name for name in changed if name not in following and used & {name, *self._followers(name)}]
        return sources + [ref for ref, digest in bad.bases.items() if digest in digests and good.bases[ref] != digest]

    def _move(self, start: Lock, end: Lock, inputs: Sequence[str]) -> Lock:
        names = [moved for name in inputs if name in self._sources for moved in (name, *self._followers(name))]
        sources = start.sources | {name: end.sources[name] for name in names if name in end.sources}
        bases = start.bases | {name: end.bases[name] for name in inputs if name in end.bases}
        return start.model_copy(update={"sources": sources, "bases": bases})

    def _among_inputs(self, good: Lock, bad: Lock) -> Blame:
        if not (moved := self._moved(good, bad)):
            return Blame("unconfirmed", f"no source or base differs between {good.date} and {bad.date}", bad)
        blamed, scaffolding = to_blame(
            moved, lambda some: self._trials.test(self._move(good, bad, some), f"only {', '.join(some)} moved")
        )
        start = self._move(good, bad, scaffolding)
        end = self._move(start, bad, blamed)
        if len(blamed) > 1:
            return Blame(
                "combination", f"no single commit: it takes {' and '.join(blamed)} moving together", end, inputs=blamed
            )
        if (name := blamed[0]) not in self._sources:
            message = f"a base, not a commit: {name} moved from {good.bases[name]} to {bad.bases[name]}"
            return Blame("base", message, end, inputs=blamed)
        return self._in_source(name, start, end)

    def _in_source(self, name: str, good: Lock, bad: Lock) -> Blame:
        old, new = good.sources[name], bad.sources[name]
        commits = commits_between(self._sources[name].git or "", old.commit, new.commit) if old.git and new.git else []
        if not commits:
            return Blame(
                "release", f"{name} going from {old.label} to {new.label} is to blame", bad, name, inputs=[name]
            )

        @functools.cache
        def lock_at(index: int) -> Lock:
            if index in (-1, len(commits) - 1):
                return good if index < 0 else bad
            moving = (name, *self._followers(name))
            others = {other: source for other, source in good.sources.items() if other not in moving}
            definitions = {other: self._sources[other] for other in moving}
            return with_sources(good.model_copy(update={"sources": others}), definitions, {name: commits[index].id})

        last_good, first = first_bad(
            len(commits), lambda index: self._trials.test(lock_at(index), f"{name} {commits[index].id[:7]}")
        )
        before, after = lock_at(last_good), lock_at(first)
        for pinned in self._followers(name):
            if before.sources.get(pinned) != after.sources.get(pinned):
                repinned = self._move(before, after, [pinned])
                if self._trials.test(repinned, f"only the pin of {pinned} moved") == "bad":
                    blame = self._in_source(pinned, before, repinned)
                    blame.message += f" (pinned by {name} {commits[first].id[:7]})"
                    return blame
        if len(suspects := [commit.id for commit in commits[last_good + 1 : first + 1]]) > 1:
            message = f"one of {len(suspects)} commits of {name}; all but the last cannot be tested"
            return Blame("range", message, after, name, inputs=[name], candidates=suspects)
        return Blame(
            "commit", f"the first bad commit is {name} {commits[first].id}", after, name, commits[first], [name]
        )
