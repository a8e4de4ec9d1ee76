"""Decides which results of past nights are kept."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from nightly.config.model import Retention
from nightly.store.record import LastGood, Place, Record, Result

# A run that has written nothing for this long was killed.
PRESUMED_DEAD = timedelta(days=2)
SCOPE_DAYS = 7


def is_alive(run: Record, now: datetime) -> bool:
    return run.running and now - run.updated < PRESUMED_DEAD


@dataclass
class Sorting:
    kept: list[Result] = field(default_factory=list)
    dropped: list[tuple[Result, str]] = field(default_factory=list)  # with the reason
    kept_dates: set[str] = field(default_factory=set)


def sort_out(
    runs: Sequence[Record], last_good: Iterable[LastGood], keep: Retention, now: datetime, scope: str
) -> Sorting:
    """A result stays if any rule keeps it. A scope, such as a pull request's, goes by age alone."""
    days = keep.keep_days or (SCOPE_DAYS if scope else 0)
    count = 0 if scope else keep.keep_last or 0
    whole = {run.lock.date for run in runs if is_alive(run, now)}
    whole |= {run.lock.date for run in runs if days and now - run.lock.time < timedelta(days=days)}
    every: dict[Place, set[str]] = defaultdict(set)
    good: dict[Place, set[str]] = defaultdict(set)
    for run in runs:
        for result in run.images:
            every[result.place].add(run.lock.date)
            good[result.place] |= {run.lock.date} if result.good else set()
    spared = {place: {*_last(every[place], count), *_last(good[place], 0 if scope else count or 1)} for place in every}
    sorting = Sorting(kept_dates=set(whole))
    for last in () if scope else last_good:
        sorting.kept.append(last.result)
        spared.setdefault(last.result.place, set()).add(last.date)
    rules = [f"not among the last {count}"] * bool(count) + [f"older than {days} days"] * bool(days)
    for run in runs:
        for result in run.images:
            if run.lock.date in whole or run.lock.date in spared[result.place]:
                sorting.kept.append(result)
                sorting.kept_dates.add(run.lock.date)
            else:
                sorting.dropped.append((result, f"night {run.lock.date} is {' and '.join(rules)}"))
    return sorting


def _last(dates: set[str], count: int) -> list[str]:
    return sorted(dates, reverse=True)[:count]
