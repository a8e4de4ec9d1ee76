"""Decides which results of past nights are kept."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from nightly.config.model import Retention
from nightly.store.record import JobId, LastGood, Record, Result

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
