"""Chooses the two nights that `diff` compares."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from nightly.config.lock import Lock
from nightly.night.workspace import Workspace
from nightly.plan.select import names_that_fit
from nightly.records.history import History
from nightly.records.queries import RECENT_NIGHTS, Latest, latest_results, newest_results
from nightly.records.record import JobId, Record
from nightly.records.records import Records, read_latest_results
from nightly.support.errors import UsageError, logger


class Side(NamedTuple):
    """One side of a comparison: a night's lock, and the results that stood once that night had run."""

    lock: Lock
    results: Mapping[JobId, Latest]

    def of_cells(self, cells: Collection[str] | None) -> "Side":
        """The same with only these cells, or with all for None."""
        return Side(self.lock, {job: found for job, found in self.results.items() if not cells or job.cell in cells})


def choose_sides(
    space: Workspace, history: History, old: str | None, new: str | None, globs: Sequence[str]
) -> tuple[Side, Side]:
    """The named nights. The default for `new` is each job's newest result, and for `old` the last all-good night."""
    records = space.records()
    after = _named(records, new) if new else _newest(records, space.jobs)
    cells = names_that_fit({job.cell for job in after.results}, globs) if globs else None
    after = after.of_cells(cells)
    before = _named(records, old).of_cells(cells) if old else _last_good(records, history, after, cells)
    return before, after


def _named(records: Records, date: str) -> Side:
    night = records.night(date)
    return Side(night.lock, latest_results([night]))


def _newest(records: Records, jobs: Collection[JobId] | None) -> Side:
    nights = list(islice(_nights_back(records, None), 1 if jobs else RECENT_NIGHTS))[::-1]
    if not nights:
        raise records.none_readable()
    results = newest_results(nights, jobs)
    return Side(nights[-1].lock, results | read_latest_results(records, set(jobs or ()) - results.keys()))


def _last_good(records: Records, history: History, after: Side, cells: Collection[str] | None) -> Side:
    nights = _nights_before(records, history, after)
    sides = []  # newest first, each with what the nights before it add
    for count in range(len(nights), 0, -1):
        results = newest_results(nights[:count], after.results.keys())
        sides.append(Side(nights[count - 1].lock, results).of_cells(cells))
    for side in sides:
        if side.results and not _failing(side, history):
            return side
    logger.warning(f"no recent night passed in every cell; comparing with night {sides[0].lock.date}")
    return sides[0]


def _nights_before(records: Records, history: History, after: Side) -> list[Record]:
    """The few nights that can be the last all-good one, oldest first."""
    earlier = [date for date in records.dates() if date < after.lock.date]
    # No night after a failing job's last good one has passed in every cell, so those need not be read.
    failing = filter(None, map(history.current, _failing(after, history)))
    end = min({good.date for good in failing}.intersection(earlier), default=after.lock.date)
    nights: list[Record] = []
    for night in islice(_nights_back(records, [date for date in earlier if date <= end]), RECENT_NIGHTS):
        nights.insert(0, night)
        if after.results.keys() <= {result.job_id for result in filter(history.keeps_tags, night.images)}:
            break
    if not nights:
        raise UsageError(f"no night before {after.lock.date} has a record to read, so there is nothing to compare")
    return nights


def _failing(side: Side, history: History) -> list[JobId]:
    return [job_id for job_id, latest in side.results.items() if not history.keeps_tags(latest.result)]


def _nights_back(records: Records, dates: list[str] | None) -> Iterator[Record]:
    """Reads these nights one at a time, newest first, and passes over those that have no results."""
    return (night for night in map(records.merged, records.runs_back(dates)) if night.images)
