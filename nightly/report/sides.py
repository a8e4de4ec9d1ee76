"""Chooses the two sides that `nightly diff` compares."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from nightly.config.lock import Lock
from nightly.config.template import Cell
from nightly.plan.select import choose_cells
from nightly.report import recent
from nightly.store.history import Latest, latest_results, read_latest_results
from nightly.store.record import JobId, Record, Result
from nightly.store.records import Records
from nightly.support.errors import UsageError
from nightly.support.failures import Warn


@dataclass(frozen=True)
class Side:
    """One side of a comparison: a night's lock, and the results that stood once that night had run."""

    lock: Lock
    results: Mapping[JobId, Latest]

    def of_cells(self, cells: Collection[str] | None) -> "Side":
        """The same with only these cells, or with all for None."""
        return Side(self.lock, {job: found for job, found in self.results.items() if not cells or job.cell in cells})


def choose_sides(
    records: Records, jobs: Collection[JobId] | None, old: str | None, new: str | None, globs: Sequence[str], warn: Warn
) -> tuple[Side, Side]:
    """The named nights. The default for `new` is each job's newest result, and for `old` the last all-good night.

    `jobs` are the configuration's, if there is one, and `globs` choose among the cells.
    """
    after = _named(records, new) if new else _newest(records, jobs)
    cells = {cell.name for cell in choose_cells([Cell(job.cell, "", {}) for job in after.results], globs, ())}
    chosen = cells if globs else None
    after = after.of_cells(chosen)
    return _named(records, old).of_cells(chosen) if old else _last_good(records, after, chosen, warn), after


def _named(records: Records, date: str) -> Side:
    night = records.night(date)
    return Side(night.lock, latest_results([night]))


def _newest(records: Records, jobs: Collection[JobId] | None) -> Side:
    nights = list(islice(_nights_back(records, records.dates()), 1 if jobs else recent.RECENT_NIGHTS))[::-1]
    if not nights:
        raise recent.none_readable(records)
    results = recent.newest_results(nights, jobs)
    return Side(nights[-1].lock, results | read_latest_results(records, set(jobs or ()) - results.keys()))


def _last_good(records: Records, after: Side, cells: Collection[str] | None, warn: Warn) -> Side:
    earlier = [date for date in records.dates() if date < after.lock.date]
    # No night after a failing job's last good one has passed in every cell, so those need not be read.
    failing = map(records.last_good, _failing(after, records))
    end = min((good.date for good in failing if good and good.date in earlier), default=after.lock.date)
    nights: list[Record] = []
    for night in islice(_nights_back(records, [date for date in earlier if date <= end]), recent.RECENT_NIGHTS):
        nights.insert(0, night)
        if after.results.keys() <= {result.job_id for result in night.images if _stands(result, records)}:
            break
    if not nights:
        raise UsageError(f"no night before {after.lock.date} has a record to read, so there is nothing to compare")
    sides = [
        Side(night.lock, recent.newest_results(nights[:count], after.results.keys())).of_cells(cells)
        for count, night in enumerate(nights, start=1)
    ]
    good = [side for side in sides if side.results and not _failing(side, records)]
    if not good:
        warn(f"no recent night passed in every cell; comparing with night {sides[-1].lock.date}")
    return (good or sides)[-1]


def _failing(side: Side, records: Records) -> list[JobId]:
    return [job_id for job_id, latest in side.results.items() if not _stands(latest.result, records)]


def _stands(result: Result, records: Records) -> bool:
    return result.good and not records.is_withdrawn(result.digest)


def _nights_back(records: Records, dates: list[str]) -> Iterator[Record]:
    """Reads these nights one at a time, newest first, and passes over those that have no results."""
    return (night for night in map(records.find_night, reversed(dates)) if night and night.images)
