"""Reads all records, one night at a time, and works out from them what a prune has to keep."""

import heapq
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from nightly.config.lock import night_name
from nightly.config.model import Check, Retention
from nightly.config.project import Project
from nightly.night.preflight import Kinship, foreign
from nightly.plan.select import project_jobs
from nightly.records import kinds
from nightly.records.kinds import BISECT_SCOPE, Retag, in_scope, split_scope
from nightly.records.loading import load_history
from nightly.records.record import PRESUMED_DEAD, JobId, Record, Result
from nightly.records.store import Store
from nightly.support import process
from nightly.support.clock import now
from nightly.support.errors import NightlyError
from nightly.support.reference import DIGEST, tag_of

SCOPE_DAYS = 7
SHOWN_DAYS = 90  # for so long the small records of a real night stay, for the report page
_IN_USE_TIMEOUT = 600


class Entry(NamedTuple):
    """What a prune needs to know of one result. A long history's results themselves would not fit in memory."""

    job_id: JobId
    night: str
    scope: str = ""
    key: str | None = None
    digest: str | None = None
    own_tag: str | None = None
    dated_tags: tuple[str, ...] = ()
    moving_tags: tuple[str, ...] = ()
    generation: str = ""
    under: tuple[str, ...] = ()  # the digests, own tags and generations of its parents, or else their keys
    named: tuple[str, ...] = ()  # the digests of its bases, and of the baselines that it lags behind
    is_good: bool = False  # it was published, and keeps its tags

    @classmethod
    def of(cls, result: Result, night: str, scope: str = "", *, is_good: bool = False) -> "Entry":
        """Takes that from a result."""
        under = [key for image, key in result.inputs.needs.items() if image not in result.parents]
        for parent in result.parents.values():
            under += [parent.digest, parent.own_tag]
        under += [generation.name for generation in result.parent_generations.values()]
        lagging = [str(outcome.baseline) for outcome in result.benchmarks if outcome.status != "passed"]
        named = [*(result.locked_bases or {}).values(), *DIGEST.findall(" ".join(lagging))]
        return cls(
            job_id=JobId(*_interned(result.job_id)),
            night=sys.intern(night),
            scope=scope,
            key=result.key,
            digest=result.digest,
            own_tag=result.own_tag,
            dated_tags=_interned(map(tag_of, result.dated_tags)),
            moving_tags=_interned(map(tag_of, result.moving_tags)),
            generation=sys.intern(result.cache_bust),
            under=_interned(under),
            named=_interned(named),
            is_good=is_good,
        )


def _interned(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(sys.intern, words))


class RunSummary(NamedTuple):
    """What a prune needs to know of one run."""

    scope: str
    night: str
    time: datetime
    entries: Sequence[Entry]
    is_alive: bool = False
    bases: tuple[str, ...] = ()


def days_kept(keep: Retention, scope: str) -> int:
    """For how many days every night of the scope is kept."""
    return keep.keep_days or (SCOPE_DAYS if scope else 0)


def retired_jobs(runs: Iterable[RunSummary], configured: Collection[JobId], keep: Retention) -> set[JobId]:
    """The jobs that have left the configuration, and have had no real night for `retired-days`."""
    real = sorted((run for run in runs if not run.scope), key=lambda run: run.time)
    newest = {entry.job_id: run.time for run in real for entry in run.entries}
    limit = timedelta(days=keep.retired_days) if keep.retired_days else timedelta.max
    return {job_id for job_id, time in newest.items() if now() - time > limit} - set(configured)


def whole_nights(runs: Iterable[RunSummary], keep: Retention, at: datetime) -> set[tuple[str, str]]:
    """The nights, each with its scope, that are still running or are young enough."""
    nights = set()
    for run in runs:
        days = days_kept(keep, run.scope)
        if run.is_alive or (days and at - run.time < timedelta(days=days)):
            nights.add((run.scope, run.night))
    return nights


def last_nights(entries: Iterable[Entry], count: int) -> set[tuple[JobId, str]]:
    """Each job's last so many real nights, and as many good ones, or at least one."""
    every: dict[JobId, set[str]] = defaultdict(set)
    good: dict[JobId, set[str]] = defaultdict(set)
    for entry in entries:
        if not entry.scope:
            every[entry.job_id].add(entry.night)
            if entry.is_good:
                good[entry.job_id].add(entry.night)
    return {
        (job_id, night)
        for job_id, nights in every.items()
        for night in (*heapq.nlargest(count, nights), *heapq.nlargest(count or 1, good[job_id]))
    }


def _images_in_use(command: str) -> set[str]:
    """The words that `retention.in-use` prints. Any failure, in a pipeline too, is an error."""
    code, output = process.capture(Check(run=command).command, _IN_USE_TIMEOUT)
    if code:
        said = output.rpartition("\n")[2]
        raise NightlyError(f"retention.in-use ended with {code}, so nothing is deleted" + (f": {said}" if said else ""))
    return set(re.findall(r"[\w.:/@-]+", output))


class Inventory:
    """A project's records as one listing shows them. Another project's runs in the same repository are all kept."""

    def __init__(self, project: Project, store: Store, keep: Retention) -> None:
        self.project, self.store, self._keep = project, store, keep
        self.names = store.records.list_all()
        self.history = load_history(store, recent=1)
        self.own, self.foreign = self._read_runs()
        runs = list(self.own.values())
        self.retired = retired_jobs(runs, project_jobs(project), keep)
        self.is_busy = any(run.is_alive for run in runs)

        self.kept_nights = whole_nights(runs, keep, now())
        self.kept: list[Entry] = []
        self.dropped = [entry for run in runs for entry in run.entries]
        self._spare({entry for entry in self.dropped if (entry.scope, entry.night) in self.kept_nights})
        self._keep_last()
        self._keep_what_recovery_needs()
        self.kept += [entry for run in self.foreign.values() for entry in run.entries]
        self._keep_in_use()
        self.spent_retags = self._keep_retagged()
        self.has_unreadable_records = False  # of a night that may be kept
        # The digests, own tags, generations and keys that must stay. A key stands for all its builds.
        self.needed = self._keep_unreadable()
        for entry in self.kept:
            self.needed.update(filter(None, [entry.digest, entry.own_tag or entry.key, entry.generation, *entry.under]))
        # A run that is still going can come to use what is not kept, so it is read again before anything is deleted.
        ended = {name for name, run in (self.own | self.foreign).items() if not run.is_alive}
        self.known_runs = ended | set(self.spent_retags) | set(store.records.unreadable)

    def _read_runs(self) -> tuple[dict[str, RunSummary], dict[str, RunSummary]]:
        """The project's own runs and the others', by stored name."""
        runs: dict[Kinship, dict[str, RunSummary]] = defaultdict(dict)
        for scope in sorted(self.store.records.scopes()):
            for night in self.store.records.scoped(scope).runs_back():
                for name, run in night.runs.items():
                    runs[Kinship.of(self.project, run)][in_scope(scope, name)] = self._summary(scope, run)
        strangers = foreign(self.project, runs)
        own: dict[str, RunSummary] = {}
        others: dict[str, RunSummary] = {}
        for kinship, named in runs.items():
            (others if kinship in strangers else own).update(named)
        return own, others

    def _summary(self, scope: str, run: Record) -> RunSummary:
        date = run.lock.date
        entries = [Entry.of(result, date, scope) for result in run.attempts if result.purpose != "bisect"]
        entries += [Entry.of(result, date, scope, is_good=self.history.keeps_tags(result)) for result in run.images]
        bases = tuple(map(sys.intern, run.lock.bases.values()))
        return RunSummary(scope, sys.intern(date), run.lock.time, entries, run.is_alive(now()), bases)

    def why_dropped(self, entry: Entry) -> str:
        """The reason that no rule keeps a result."""
        if entry.job_id in self.retired:
            return f"{entry.job_id.cell} has been retired for over {self._keep.retired_days} days"
        count, days = 0 if entry.scope else self._keep.keep_last, days_kept(self._keep, entry.scope)
        rules = {f"not among the last {count}": count, f"older than {days} days": days}
        return f"night {entry.night} is {' and '.join(filter(rules.get, rules))}"

    def tags_that_go_with(self, entry: Entry) -> set[str]:
        """A dropped result's tags, but for the moving ones of a job that goes on."""
        return {*entry.dated_tags, *(entry.moving_tags if entry.scope or entry.job_id in self.retired else ())}

    def _spare(self, needed: Collection[Entry]) -> None:
        """Keeps these entries, and their nights' records."""
        self.kept += needed
        self.kept_nights.update((entry.scope, entry.night) for entry in needed)
        self.dropped = [entry for entry in self.dropped if entry not in needed]

    def _keep_last(self) -> None:
        nights = last_nights([*self.kept, *self.dropped], self._keep.keep_last or 0)
        history = self.history
        for good in (*history.notes.values(), *history.currents().values()):  # a killed run's record may not show it
            if good.result.job_id not in self.retired:
                self.kept.append(Entry.of(good.result, good.date))
                nights.add((good.result.job_id, good.date))
        real = (entry for entry in self.dropped if not entry.scope and entry.job_id not in self.retired)
        self._spare({entry for entry in real if (entry.job_id, entry.night) in nights})

    def _keep_what_recovery_needs(self) -> None:
        """Keeps both ends of each hold and of each open bisection, and the verdicts of trials while they can count."""
        records, ends = self.store.records, set(self._ends_of_holds())
        cases = [name for name in records.named(kinds.CASE) if ("", kinds.night_of(name)) in self.kept_nights]
        open_cases = [case for case in records.read_all(kinds.CASE, cases).values() if not case.culprit]
        for case in open_cases:
            ends |= {(case.symptom.job_id.cell, case.good.date), (case.symptom.job_id.cell, case.bad.date)}
        if open_cases or self.is_busy:
            self.kept_nights.add((BISECT_SCOPE, ""))
        self._spare({entry for entry in self.dropped if (entry.job_id.cell, entry.night) in ends})

    def _ends_of_holds(self) -> Iterator[tuple[str, str]]:
        for job_id, good in self.history.currents().items():
            for hold in good.result.held.values():
                passed = (entry.night for entry in self.dropped if entry.job_id == job_id and entry.is_good)
                yield job_id.cell, hold.since
                yield job_id.cell, max((night for night in passed if night < hold.since), default="")

    def _keep_in_use(self) -> None:
        """Keeps the bases of kept locks, the baselines of benchmarks that lag, and what `in-use` prints."""
        running = _images_in_use(self._keep.in_use) if self._keep.in_use else set()
        runs = [run for run in self.own.values() if (run.scope, run.night) in self.kept_nights]
        digests = set(DIGEST.findall(" ".join(running)))
        digests.update(*(run.bases for run in (*runs, *self.foreign.values())), *(entry.named for entry in self.kept))
        # The host and the namespace do not count, since a cluster may pull from a mirror.
        tags = {reference.partition("@")[0].rpartition("/")[2] for reference in running}

        def is_in_use(entry: Entry) -> bool:
            image = entry.job_id.image
            repository = self.store.images.name(image).rpartition("/")[2]
            if entry.digest in digests or any(f"{repository}:{tag}" in tags for tag in entry.dated_tags):
                return True
            # A node may name the part of an index that it pulled.
            return bool(
                running and entry.digest and digests.intersection(self.store.images.children(image, entry.digest))
            )

        self._spare(set(filter(is_in_use, self.dropped)))

    def _keep_retagged(self) -> list[str]:
        """Keeps the images that a promotion's or a rollback's tags still name, and gives the records that can go."""
        wanted = [want for registry, tags in self.history.promoted_tags().items() if registry for want in tags.values()]
        elsewhere = {want.promotion.updated for want in wanted if want.promotion}
        spent = []
        for name, retag in self.store.records.read_all(kinds.RETAG).items():
            if kept := [Entry.of(result, retag.lock.date) for result in retag.images if self._is_named(retag, result)]:
                self.kept += kept
                self.kept_nights.add(("", retag.lock.date))
            elif ("", retag.lock.date) not in self.kept_nights and retag.updated not in elsewhere:
                spent.append(name)  # until then, a rollback can go back to it
        return spent

    def _is_named(self, retag: Retag, result: Result) -> bool:
        if now() - retag.updated < PRESUMED_DEAD:
            return True  # its tags may be yet to come
        tags = () if retag.to else map(tag_of, set(result.tags) - set(retag.dated_tags))
        return any(self.store.images.digest(result.image, tag) == result.digest for tag in tags)

    def _keep_unreadable(self) -> set[str]:
        """Keeps the nights of records that cannot be read, and gives all that looks like a key or digest in them."""
        mentioned: set[str] = set()
        for name, data in self.store.records.unreadable.items():
            scope, _ = split_scope(name)
            if night := kinds.night_of(name):
                young = night >= night_name(now() - timedelta(days=days_kept(self._keep, scope)))
                if not young and (scope or night < min(self._kept_in(scope), default="")):
                    continue
                self.kept_nights.add((scope, night))
            self.has_unreadable_records = True
            mentioned.update(re.findall(r"(?:sha256:)?[0-9a-f]{32,}", data.decode(errors="replace")))
        return mentioned

    def _kept_in(self, scope: str) -> list[str]:
        return [night for other, night in self.kept_nights if other == scope]

    def scope_is_over(self, scope: str) -> bool:
        """Whether nothing is kept of a scope. The real nights are never over."""
        return bool(scope) and not self._kept_in(scope) and all(run.scope != scope for run in self.foreign.values())

    def night_is_over(self, scope: str, date: str) -> bool:
        """Whether nothing is kept of a night. One that is newer than all that were read may be starting right now."""
        return (scope, date) not in self.kept_nights and date < max(self._kept_in(scope), default="")

    def is_shown(self, scope: str, date: str) -> bool:
        """Whether the report page shows a night, so that its small records stay."""
        return not scope and date >= night_name(now() - timedelta(days=SHOWN_DAYS))
