"""Counts the builds that recovery spends in one night, across all of that night's runs."""

import uuid

from nightly.config.lock import Versioned
from nightly.store.records import Records


class OutOfBuilds(Exception):
    """The night's budget does not cover the next step."""


class Budget:
    """A night's allowance of builds. Each spending is a document named `spent-DATE-COUNT-ID`."""

    def __init__(self, records: Records, date: str, limit: int) -> None:
        self._records, self._date, self._prefix, self._limit = records, date, f"spent-{date}-", limit

    def less(self, builds: int) -> "Budget":
        """The same budget, of which this many builds must be left."""
        return Budget(self._records, self._date, self._limit - builds)

    def spend(self, builds: int) -> None:
        """Books builds before they start, or raises OutOfBuilds."""
        if not builds:
            return
        if self._spent() + builds > self._limit:
            raise OutOfBuilds
        self._records.write(f"{self._prefix}{builds}-{uuid.uuid4().hex[:8]}", Versioned())
        # Of two machines that book at once, at least the later one sees both bookings here.
        if self._spent() > self._limit:
            raise OutOfBuilds

    def _spent(self) -> int:
        self._records.refresh()
        return sum(int(name.split("-")[2]) for name in self._records.named(self._prefix))
