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
from nightly.store.record import CheckResult, JobId, LastGood, Record, merge
from nightly.support import stop
from nightly.support.errors import UsageError, unknown
from nightly.support.text import slug

V = TypeVar("V", bound=Versioned)

SCOPE = re.compile(r"[a-z0-9][a-z0-9-]{0,19}")
BISECT_SCOPE = "bisect"
LOG_ENDS = 4 << 20  # a stored log keeps this much of its start, and of its end


class Pass(Versioned):
    """A check's passing verdict for one digest."""

    outcome: CheckResult


class CellState(Versioned):
    """What the webhooks were last told of a cell."""

    failing: bool
    date: str


def in_scope(scope: str, name: str) -> str:
    """A document's name as a scope writes it."""
    return f"{scope}___{name}" if scope else name


def split_scope(name: str) -> tuple[str, str]:
    """The scope of a document's name, and the rest of it."""
    found = re.fullmatch(rf"({SCOPE.pattern})___(.*)", name)
    return (found[1], found[2]) if found else ("", name)


class Records:
    """A scope's records. It also reads the passes and last good results of the real nights."""

    def __init__(self, documents: Documents, scope: str) -> None:
        self.documents, self.scope = documents, scope

    @functools.cached_property
    def _names(self) -> set[str]:
        return set(self.documents.names())

    def read(self, kind: type[V], name: str) -> V | None:
        """The scope's document of that name, if there is one."""
        return self._read(kind, in_scope(self.scope, name))

    def _read(self, kind: type[V], name: str) -> V | None:
        data = self.documents.get(name)
        return None if data is None else kind.parse(data, f"the record {name}")

    def _read_listed(self, kind: type[V], *names: str) -> V | None:
        return next((found for name in names if name in self._names and (found := self._read(kind, name))), None)

    def write(self, name: str, document: Versioned, attachment: Path | None = None) -> None:
        """Stores a document in the scope, with one attached file at most."""
        name = in_scope(self.scope, name)
        self.documents.put(name, document.model_dump_json().encode(), attachment)
        self._names.add(name)

    def named(self, prefix: str) -> list[str]:
        """The scope's document names that start with the prefix."""
        start = in_scope(self.scope, prefix)
        return sorted(split_scope(name)[1] for name in list(self._names) if name.startswith(start))

    def dates(self) -> list[str]:
        """The recorded nights, oldest first."""
        return [name[5:] for name in self.named("lock-") if re.fullmatch(r"lock-\d{8}", name)]

    def lock(self, date: str) -> Lock:
        """A night's lock. An unknown night is an error."""
        if date in self.dates() and (lock := self.read(Lock, f"lock-{date}")):
            return lock
        raise UsageError(unknown("night", date, self.dates()[-20:]) + " (a night's name is YYMMDDHH, in UTC)")

    def save_lock(self, lock: Lock) -> None:
        """Makes this the lock of its night."""
        if lock.date not in self.dates() or self.lock(lock.date) != lock:
            self.write(f"lock-{lock.date}", lock)

    def runs(self, date: str) -> list[Record]:
        """The records of a night's runs."""
        return [
            run for run in stop.in_parallel(lambda name: self.read(Record, name), self.named(f"run-{date}-")) if run
        ]

    def night(self, date: str) -> Record:
        """A night, with all its runs merged."""
        return merge(self.lock(date), self.runs(date))

    def nights(self, count: int | None = None) -> list[Record]:
        """The newest nights, oldest first."""
        return stop.in_parallel(self.night, self.dates()[-(count or 0) :])

    def last_good(self, job_id: JobId) -> LastGood | None:
        """A job's last good result in the real nights, which is also what a pull request is compared with."""
        return self._read_listed(LastGood, f"good-{slug(*job_id)}")

    def last_good_now(self, job_id: JobId) -> LastGood | None:
        """A job's last good result in this scope, read afresh, since another machine may have written it."""
        return self.read(LastGood, f"good-{slug(*job_id)}")

    def all_last_good(self) -> list[LastGood]:
        """The scope's last good result of each job."""
        return [good for good in stop.in_parallel(lambda name: self.read(LastGood, name), self.named("good-")) if good]

    def save_last_good(self, good: LastGood) -> None:
        """Replaces a job's last good result."""
        self.write(f"good-{slug(*good.result.job_id)}", good)

    def remembered(self, digest: str, definition: str) -> CheckResult | None:
        """The verdict of a check that this digest has passed before."""
        name = f"{pass_prefix(digest)}{definition}"
        found = self._read_listed(Pass, in_scope(self.scope, name), name)
        return found.outcome if found else None

    def remember(self, digest: str, definition: str, outcome: CheckResult) -> None:
        """Notes that a digest has passed a check."""
        self.write(f"{pass_prefix(digest)}{definition}", Pass(outcome=outcome))

    def save_log(self, name: str, log: Path) -> None:
        """Stores a log, or of a long one its start and its end."""
        with tempfile.NamedTemporaryFile() as packed, log.open("rb") as text:
            with gzip.open(packed.name, "wb", compresslevel=3) as written:
                written.write(text.read(LOG_ENDS))
                if (skipped := log.stat().st_size - 2 * LOG_ENDS) > 0:
                    written.write(f"\n[{skipped:,} bytes are only in the log on the machine that built]\n".encode())
                    text.seek(-LOG_ENDS, 2)
                written.write(text.read(LOG_ENDS))
            self.write(name, Versioned(), Path(packed.name))

    def log(self, name: str) -> bytes:
        """A stored log."""
        with tempfile.NamedTemporaryFile() as packed:
            self.documents.download(name, Path(packed.name))
            return gzip.decompress(Path(packed.name).read_bytes())


def pass_prefix(digest: str) -> str:
    """How the names of a digest's remembered passes start."""
    return f"pass-{digest[7:39]}-"
