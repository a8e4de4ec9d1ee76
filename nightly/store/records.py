"""Nights, last good results, remembered passes and logs, as documents.

A registry has no locks, so every run writes a document of its own, and a reader merges them.
"""

import functools
import gzip
import re
import tempfile
from pathlib import Path
from typing import TypeVar

from nightly.config.lock import Lock, Versioned
from nightly.store.documents import Documents
from nightly.store.record import CheckResult, LastGood, Place, Record, merge
from nightly.support import stop
from nightly.support.errors import UsageError, unknown
from nightly.support.text import slug

V = TypeVar("V", bound=Versioned)

SCOPE = re.compile(r"[a-z0-9][a-z0-9-]{0,19}")
LOG_ENDS = 4 << 20  # a stored log keeps this much of its start, and of its end


class Pass(Versioned):
    outcome: CheckResult


class CellState(Versioned):
    failing: bool
    date: str


def in_scope(scope: str, name: str) -> str:
    return f"{scope}___{name}" if scope else name


def split_scope(name: str) -> tuple[str, str]:
    found = re.fullmatch(rf"({SCOPE.pattern})___(.*)", name)
    return (found[1], found[2]) if found else ("", name)


class Records:
    """Writes within its scope. Passes and last good results of real nights are read from any scope."""

    def __init__(self, documents: Documents, scope: str) -> None:
        self.documents, self.scope = documents, scope

    @functools.cached_property
    def _names(self) -> set[str]:
        return set(self.documents.names())

    def read(self, kind: type[V], name: str) -> V | None:
        return self._read(kind, in_scope(self.scope, name))

    def _read(self, kind: type[V], name: str) -> V | None:
        data = self.documents.get(name)
        return None if data is None else kind.parse(data, f"the record {name}")

    def _read_listed(self, kind: type[V], *names: str) -> V | None:
        return next((found for name in names if name in self._names and (found := self._read(kind, name))), None)

    def write(self, name: str, document: Versioned, attachment: Path | None = None) -> None:
        name = in_scope(self.scope, name)
        self.documents.put(name, document.model_dump_json().encode(), attachment)
        self._names.add(name)

    def named(self, prefix: str) -> list[str]:
        start = in_scope(self.scope, prefix)
        return sorted(split_scope(name)[1] for name in list(self._names) if name.startswith(start))

    def dates(self) -> list[str]:
        return [name[5:] for name in self.named("lock-") if re.fullmatch(r"lock-\d{8}", name)]

    def lock(self, date: str) -> Lock:
        if date in self.dates() and (lock := self.read(Lock, f"lock-{date}")):
            return lock
        raise UsageError(unknown("night", date, self.dates()[-20:]) + " (a night's name is YYMMDDHH, in UTC)")

    def save_lock(self, lock: Lock) -> None:
        if lock.date not in self.dates() or self.lock(lock.date) != lock:
            self.write(f"lock-{lock.date}", lock)

    def runs(self, date: str) -> list[Record]:
        return [
            run for run in stop.in_parallel(lambda name: self.read(Record, name), self.named(f"run-{date}-")) if run
        ]

    def night(self, date: str) -> Record:
        return merge(self.lock(date), self.runs(date))

    def nights(self, count: int | None = None) -> list[Record]:
        """The newest nights, oldest first."""
        return stop.in_parallel(self.night, self.dates()[-(count or 0) :])

    def last_good(self, place: Place) -> LastGood | None:
        """Always of the real nights: that is what a pull request is compared with."""
        return self._read_listed(LastGood, f"good-{slug(*place)}")

    def last_good_now(self, place: Place) -> LastGood | None:
        """Of this scope, and read afresh: another machine may have written it since this run began."""
        return self.read(LastGood, f"good-{slug(*place)}")

    def all_last_good(self) -> list[LastGood]:
        return [good for good in stop.in_parallel(lambda name: self.read(LastGood, name), self.named("good-")) if good]

    def save_last_good(self, good: LastGood) -> None:
        self.write(f"good-{slug(*good.result.place)}", good)

    def remembered(self, digest: str, definition: str) -> CheckResult | None:
        name = f"{pass_prefix(digest)}{definition}"
        found = self._read_listed(Pass, in_scope(self.scope, name), name)
        return found.outcome if found else None

    def remember(self, digest: str, definition: str, outcome: CheckResult) -> None:
        self.write(f"{pass_prefix(digest)}{definition}", Pass(outcome=outcome))

    def save_log(self, name: str, log: Path) -> None:
        with tempfile.NamedTemporaryFile() as packed, log.open("rb") as text:
            with gzip.open(packed.name, "wb", compresslevel=3) as written:
                written.write(text.read(LOG_ENDS))
                if (skipped := log.stat().st_size - 2 * LOG_ENDS) > 0:
                    written.write(f"\n[{skipped:,} bytes are only in the log on the machine that built]\n".encode())
                    text.seek(-LOG_ENDS, 2)
                written.write(text.read(LOG_ENDS))
            self.write(name, Versioned(), Path(packed.name))

    def log(self, name: str) -> bytes:
        with tempfile.NamedTemporaryFile() as packed:
            self.documents.download(name, Path(packed.name))
            return gzip.decompress(Path(packed.name).read_bytes())


def pass_prefix(digest: str) -> str:
    return f"pass-{digest[7:39]}-"
