"""Decides which results of past nights are kept."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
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


def apply_retention(
    runs: Sequence[Record], last_good: Iterable[LastGood], keep: Retention, now: datetime, scope: str
) -> Retained:
    """Keeps each result that any rule keeps. A scope, such as a pull request's, is kept by its age alone."""
    days = keep.keep_days or (SCOPE_DAYS if scope else 0)
    count = 0 if scope else keep.keep_last or 0
    whole = {run.lock.date for run in runs if run.is_alive(now)}
    whole |= {run.lock.date for run in runs if days and now - run.lock.time < timedelta(days=days)}
    every: dict[JobId, set[str]] = defaultdict(set)
    good: dict[JobId, set[str]] = defaultdict(set)
    for run in runs:
        for result in run.images:
            every[result.job_id].add(run.lock.date)
            good[result.job_id] |= {run.lock.date} if result.good else set()
    spared = {
        job_id: {*_last(every[job_id], count), *_last(good[job_id], 0 if scope else count or 1)} for job_id in every
    }
    retained = Retained(kept_dates=set(whole))
    for last in () if scope else last_good:
        retained.kept.append(last.result)
        spared.setdefault(last.result.job_id, set()).add(last.date)
    rules = [f"not among the last {count}"] * bool(count) + [f"older than {days} days"] * bool(days)
    for run in runs:
        for result in run.images:
            if run.lock.date in whole or run.lock.date in spared[result.job_id]:
                retained.kept.append(result)
                retained.kept_dates.add(run.lock.date)
            else:
                retained.dropped.append(Dropped(result, f"night {run.lock.date} is {' and '.join(rules)}"))
    return retained


def _last(dates: set[str], count: int) -> list[str]:
    return sorted(dates, reverse=True)[:count]
