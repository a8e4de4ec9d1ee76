"""Reads all records, and works out from them what a prune has to keep."""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from nightly.config.model import Check, Retention
from nightly.config.project import Project
from nightly.night.preflight import foreign_runs
from nightly.plan.select import project_jobs
from nightly.publish.reconcile import promoted_tags
from nightly.publish.wanted import Tag
from nightly.records import kinds
from nightly.records.kinds import Retag, in_scope, split_scope
from nightly.records.record import PRESUMED_DEAD, CheckResult, JobId, LastGood, Record, Result, all_results
from nightly.records.store import Store
from nightly.support import process, stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError
from nightly.support.reference import DIGEST, tag_of

SCOPE_DAYS = 7
_IN_USE_TIMEOUT = 600


class Dropped(NamedTuple):
    """A result that no rule keeps."""

    result: Result
    why: str
    date: str


@dataclass
class Retained:
    """Which results of a scope stay and which go."""

    kept: list[Result] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    kept_dates: set[str] = field(default_factory=set)


def days_kept(keep: Retention, scope: str) -> int:
    """For how many days every night of the scope is kept."""
    return keep.keep_days or (SCOPE_DAYS if scope else 0)


def retired_jobs(runs: Iterable[Record], configured: Collection[JobId], keep: Retention, now: datetime) -> set[JobId]:
    """The jobs that have left the configuration, and have had no night for `retired-days`."""
    if not keep.retired_days:
        return set()
    newest = {result.job_id: run for run in sorted(runs, key=lambda run: run.lock.time) for result in run.images}
    old = {job_id for job_id, run in newest.items() if now - run.lock.time > timedelta(days=keep.retired_days)}
    return old - set(configured)


def apply_retention(
    runs: Sequence[Record],
    last_good: Iterable[LastGood],
    keep: Retention,
    now: datetime,
    scope: str,
    retired: Collection[JobId] = (),
    stands: Callable[[Result], bool] = lambda result: result.good,
) -> Retained:
    """Keeps each result that any rule keeps. A scope, such as a pull request's, is kept by its age alone."""
    days = days_kept(keep, scope)
    count = 0 if scope else keep.keep_last or 0
    retained = Retained()
    every: dict[JobId, set[str]] = defaultdict(set)  # each job's nights
    good: dict[JobId, set[str]] = defaultdict(set)
    whole_nights = set()
    for run in runs:
        if run.is_alive(now) or (days and now - run.lock.time < timedelta(days=days)):
            whole_nights.add(run.lock.date)
        for result in run.images:
            every[result.job_id].add(run.lock.date)
            if stands(result):
                good[result.job_id].add(run.lock.date)
    retained.kept_dates |= whole_nights

    spared: dict[JobId, set[str]] = defaultdict(set)
    if not scope:
        for job_id in every.keys() - set(retired):
            spared[job_id] = {*heapq.nlargest(count, every[job_id]), *heapq.nlargest(count or 1, good[job_id])}
        for last in last_good:  # a killed run's record may not show it
            if last.result.job_id not in retired:
                retained.kept.append(last.result)
                spared[last.result.job_id].add(last.date)

    rules = [f"not among the last {count}"] if count else []
    rules += [f"older than {days} days"] if days else []
    for run in runs:
        for result in run.images:
            if run.lock.date in whole_nights or run.lock.date in spared[result.job_id]:
                retained.kept.append(result)
                retained.kept_dates.add(run.lock.date)
            elif result.job_id in retired:
                why = f"{result.cell} has been retired for over {keep.retired_days} days"
                retained.dropped.append(Dropped(result, why, run.lock.date))
            else:
                why = f"night {run.lock.date} is {' and '.join(rules)}"
                retained.dropped.append(Dropped(result, why, run.lock.date))
    return retained


def _lagging(result: Result) -> list[CheckResult]:
    return [outcome for outcome in result.benchmarks if outcome.status != "passed"]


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
        self.project, self.store = project, store
        records = store.records
        scopes = sorted(records.scopes())
        runs: dict[str, Record] = {}  # by stored name
        for scope in scopes:
            scoped = records.scoped(scope)
            for night in stop.in_parallel(scoped.named_runs, scoped.dates()):
                runs |= {in_scope(scope, name): run for name, run in night.items()}
        foreign_ids = set(map(id, foreign_runs(project, list(runs.values()))))
        self.foreign: dict[str, Record] = {}
        own: dict[str, list[Record]] = defaultdict(list)  # by scope
        for name, run in runs.items():
            if id(run) in foreign_ids:
                self.foreign[name] = run
            else:
                own[split_scope(name)[0]].append(run)

        self.retired = retired_jobs(own[""], project_jobs(project), keep, now())
        last_good = records.all_last_good()
        self.scopes = {
            scope: apply_retention(own[scope], last_good, keep, now(), scope, self.retired, records.stands)
            for scope in scopes
        }
        self._keep_what_recovery_needs(last_good)
        self._keep_in_use(keep, list(runs.values()))
        self.spent_retags = self._keep_retagged()
        self.has_unreadable_records = False  # of a night that may be kept
        self._mentioned = self._keep_unreadable(keep)

        self.dropped = [dropped for retained in self.scopes.values() for dropped in retained.dropped]
        self.kept = [result for retained in self.scopes.values() for result in retained.kept]
        self.kept += all_results(self.foreign.values())
        self.kept_keys = {result.key for result in self.kept} | self._mentioned
        self.kept_keys |= {key for result in self.kept for key in result.inputs.needs.values()}
        # A run that is still going can come to use what is not kept, so it is read again before anything is deleted.
        ended = {name for name, run in runs.items() if not run.is_alive(now())}
        self.known_runs = ended | set(self.spent_retags) | set(records.unreadable)

    def _spare(self, is_needed: Callable[[Dropped], bool]) -> None:
        """Keeps those of the dropped results that are needed, and their nights' records."""
        for retained in self.scopes.values():
            dropped, retained.dropped = retained.dropped, []
            for one in dropped:
                if is_needed(one):
                    retained.kept.append(one.result)
                    retained.kept_dates.add(one.date)
                else:
                    retained.dropped.append(one)

    def _keep_what_recovery_needs(self, last_good: Sequence[LastGood]) -> None:
        """Keeps what a pause stays at, and both ends of each hold and of each open bisection."""
        records, real = self.store.records, self.scopes[""]
        restored = [good for pause in records.pauses().values() for good in pause.restored]
        real.kept += [good.result for good in restored]
        ends = {(good.result.cell, good.date) for good in restored}
        for good in last_good:
            own = [one for one in real.dropped if one.result.job_id == good.result.job_id and one.result.good]
            for hold in good.result.held.values():
                last_free = max((one.date for one in own if one.date < hold.since), default="")
                ends |= {(good.result.cell, hold.since), (good.result.cell, last_free)}
        cases = [name for name in records.named(kinds.CASE) if kinds.night_of(name) in real.kept_dates]
        for case in records.read_all(kinds.CASE, cases).values():
            if not case.culprit:
                ends |= {(case.symptom.job_id.cell, lock.date) for lock in (case.good, case.bad)}
        self._spare(lambda one: (one.result.cell, one.date) in ends)

    def _keep_in_use(self, keep: Retention, runs: Sequence[Record]) -> None:
        """Keeps the bases of kept locks, the baselines of benchmarks that lag, and what `in-use` prints."""
        dates = {date for retained in self.scopes.values() for date in retained.kept_dates}
        named: set[str] = set()
        for run in (*(run for run in runs if run.lock.date in dates), *self.foreign.values()):
            for bases in (run.lock.bases, *(cell.bases for cell in run.lock.cells.values())):
                named.update(bases.values())
            named.update(outcome.baseline or "" for result in run.images for outcome in _lagging(result))
        running = _images_in_use(keep.in_use) if keep.in_use else set()
        digests = set(DIGEST.findall(" ".join(named | running)))
        # The host and the namespace do not count, since a cluster may pull from a mirror.
        tags = {reference.partition("@")[0].rpartition("/")[2] for reference in running}

        def is_in_use(one: Dropped) -> bool:
            result = one.result
            if result.digest in digests or tags.intersection(tag.rpartition("/")[2] for tag in result.dated_tags):
                return True
            # A node may name the part of an index that it pulled.
            parts = self.store.images.children(result.image, result.digest) if running and result.digest else []
            return bool(digests.intersection(parts))

        self._spare(is_in_use)

    def _keep_retagged(self) -> list[str]:
        """Keeps the images that a promotion's or a rollback's tags still name, and gives the records that can go."""
        records, images, real = self.store.records, self.store.images, self.scopes[""]
        retags = records.read_all(kinds.RETAG)
        tags = promoted_tags(records, retags.values())

        def is_named(result: Result) -> bool:
            return any(images.digest(result.image, tag_of(tag)) == result.digest for tag in result.tags)

        def is_wanted_elsewhere(retag: Retag) -> bool:
            for result in retag.images:
                for reference in set(result.tags) - set(retag.dated_tags):
                    want = tags[retag.to].get(Tag(result.image, tag_of(reference)))
                    if want and want.digest == result.digest:
                        return True
            return False

        spent = []
        for name, retag in retags.items():
            young = now() - retag.updated < PRESUMED_DEAD  # its tags may be yet to come
            if kept := [result for result in retag.images if young or (not retag.to and is_named(result))]:
                real.kept += kept
                real.kept_dates.add(retag.lock.date)
            elif retag.lock.date not in real.kept_dates and not (retag.to and is_wanted_elsewhere(retag)):
                spent.append(name)  # until then, a rollback can go back to it
        return spent

    def _keep_unreadable(self, keep: Retention) -> set[str]:
        """Keeps the nights of records that cannot be read, and gives all that looks like a key or digest in them."""
        mentioned: set[str] = set()
        for name, data in self.store.records.unreadable.items():
            scope, _ = split_scope(name)
            dates = self.scopes[scope].kept_dates
            if night := kinds.night_of(name):
                young = night >= f"{now() - timedelta(days=days_kept(keep, scope)):%y%m%d%H}"
                if not young and (scope or night < min(dates, default="")):
                    continue
                dates.add(night)
            self.has_unreadable_records = True
            mentioned.update(re.findall(r"(?:sha256:)?[0-9a-f]{32,}", data.decode(errors="replace")))
        return mentioned

    def kept_digests(self, image: str) -> set[str]:
        """The digests of one image that must stay, whatever becomes of their tags."""
        kept = {result.digest for result in self.kept if result.image == image and result.digest}
        return kept | {digest for digest in self._mentioned if digest.startswith("sha256:")}

    def scope_is_over(self, scope: str) -> bool:
        """Whether nothing is kept of a scope. The real nights are never over."""
        in_use = any(split_scope(name)[0] == scope for name in self.foreign)
        return bool(scope) and not in_use and not self.scopes.get(scope, Retained()).kept_dates

    def night_is_over(self, scope: str, date: str) -> bool:
        """Whether nothing is kept of a night. One that is newer than all that were read may be starting right now."""
        kept = self.scopes.get(scope, Retained()).kept_dates
        return date not in kept and date < max(kept, default="")
