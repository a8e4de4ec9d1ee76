"""Reads all records, and works out from them what a prune has to keep."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from nightly.config.model import Retention
from nightly.config.project import Project
from nightly.night.preflight import foreign_runs
from nightly.plan.select import project_jobs
from nightly.records import kinds
from nightly.records.kinds import in_scope, split_scope
from nightly.records.record import PRESUMED_DEAD, JobId, LastGood, Record, Result
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.reference import tag_of

SCOPE_DAYS = 7


class Dropped(NamedTuple):
    """A result that no rule keeps."""

    result: Result
    why: str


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
    is_withdrawn: Callable[[str | None], bool] = lambda _: False,
) -> Retained:
    """Keeps each result that any rule keeps. A scope, such as a pull request's, is kept by its age alone."""
    days, count = days_kept(keep, scope), 0 if scope else keep.keep_last or 0
    whole = {run.lock.date for run in runs if run.is_alive(now)}
    whole |= {run.lock.date for run in runs if days and now - run.lock.time < timedelta(days=days)}
    every: dict[JobId, set[str]] = defaultdict(set)
    good: dict[JobId, set[str]] = defaultdict(set)
    for run in runs:
        for result in run.images:
            every[result.job_id].add(run.lock.date)
            if result.good and not is_withdrawn(result.digest):
                good[result.job_id].add(run.lock.date)
    spared: dict[JobId, set[str]] = defaultdict(set)
    for job_id in every.keys() - set(retired):
        spared[job_id] = {*_last(every[job_id], count), *_last(good[job_id], 0 if scope else count or 1)}
    retained = Retained(kept_dates=set(whole))
    for last in () if scope else last_good:
        if last.result.job_id not in retired:
            retained.kept.append(last.result)
            spared[last.result.job_id].add(last.date)
    rules = " and ".join([f"not among the last {count}"] * bool(count) + [f"older than {days} days"] * bool(days))
    for run in runs:
        for result in run.images:
            if run.lock.date in whole or run.lock.date in spared[result.job_id]:
                retained.kept.append(result)
                retained.kept_dates.add(run.lock.date)
            elif result.job_id in retired:
                retained.dropped.append(
                    Dropped(result, f"{result.cell} has been retired for over {keep.retired_days} days")
                )
            else:
                retained.dropped.append(Dropped(result, f"night {run.lock.date} is {rules}"))
    return retained


def _last(dates: set[str], count: int) -> list[str]:
    return sorted(dates, reverse=True)[:count]


class Inventory:
    """A project's records as one listing shows them. Another project's runs in the same repository are all kept."""

    def __init__(self, project: Project, store: Store, keep: Retention) -> None:
        self.project, self.store = project, store
        records = store.records
        runs = {scope: self._read_runs(scope) for scope in sorted(records.scopes())}
        everyones = [run for named in runs.values() for run in named.values()]
        foreign = set(map(id, foreign_runs(project, everyones)))
        self.foreign = {name: run for named in runs.values() for name, run in named.items() if id(run) in foreign}
        own = {scope: [run for run in named.values() if id(run) not in foreign] for scope, named in runs.items()}

        configured = project_jobs(project)
        self.retired = retired_jobs(own[""], configured, keep, now())
        last_good = records.all_last_good()
        self.scopes = {
            scope: apply_retention(own[scope], last_good, keep, now(), scope, self.retired, records.is_withdrawn)
            for scope in runs
        }
        self.spent_retags = self._keep_retagged()
        self._mentioned = self._keep_unreadable(keep)

        self.kept = [result for retained in self.scopes.values() for result in retained.kept]
        self.kept += [result for run in self.foreign.values() for result in run.images]
        self.kept_keys = {key for r in self.kept for key in (r.key, *r.inputs.needs.values()) if key} | self._mentioned
        # A run that is still going can come to use what is not kept, so it is read again before anything is deleted.
        ended = {name for named in runs.values() for name, run in named.items() if not run.is_alive(now())}
        self.known_runs = ended | set(self.spent_retags) | set(records.unreadable)

    def _read_runs(self, scope: str) -> dict[str, Record]:
        records = self.store.records.scoped(scope)
        nights = stop.in_parallel(records.named_runs, records.dates())
        return {in_scope(scope, name): run for night in nights for name, run in night.items()}

    def _keep_retagged(self) -> list[str]:
        """Keeps the images that a promotion's or a rollback's tags still name, and gives the records that name none."""
        records, images, spent = self.store.records, self.store.images, []

        def still_named(result: Result) -> bool:
            return any(images.digest(result.image, tag_of(tag)) == result.digest for tag in result.tags)

        for name, retag in records.read_all(kinds.RETAG).items():
            young = now() - retag.updated < PRESUMED_DEAD  # its tags may be yet to come
            if kept := [result for result in retag.images if young or still_named(result)]:
                self.scopes[""].kept += kept
                self.scopes[""].kept_dates.add(retag.lock.date)
            else:
                spent.append(name)
        return spent

    def _keep_unreadable(self, keep: Retention) -> set[str]:
        """Keeps the nights of records that cannot be read, and gives all that looks like a key or digest in them."""
        self.has_blind_spot = False
        mentioned: set[str] = set()
        for name, data in self.store.records.unreadable.items():
            scope, _ = split_scope(name)
            dates = self.scopes[scope].kept_dates
            if night := kinds.night_of(name):
                young = night >= f"{now() - timedelta(days=days_kept(keep, scope)):%y%m%d%H}"
                if not young and (scope or night < min(dates, default="")):
                    continue
                dates.add(night)
            self.has_blind_spot = True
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
