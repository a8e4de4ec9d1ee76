"""Nights, last good results, remembered passes and logs, as documents.

A registry has no locks, so every run writes a document of its own, and a reader merges them.
"""

import gzip
import re
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from nightly.config.lock import Lock, Versioned
from nightly.store.documents import Documents
from nightly.store.notes import Forced, NightBundle, Pass, Withdrawal
from nightly.store.record import CheckResult, JobId, LastGood, Record, merge, now
from nightly.support import stop
from nightly.support.errors import LoginRefused, NightlyError, TransientError, UsageError
from nightly.support.failures import Warn
from nightly.support.once import Memo
from nightly.support.text import fingerprint, slug

V = TypeVar("V", bound=Versioned)

SCOPE = re.compile(r"[a-z0-9][a-z0-9-]{0,19}")
BISECT_SCOPE = "bisect"
LOG_ENDS = 4 << 20  # a stored log keeps this much of its start, and of its end
_SCOPED = re.compile(rf"({SCOPE.pattern})___(.*)")
_WORTH_BUNDLING = 3  # runs in a night


def in_scope(scope: str, name: str) -> str:
    """A document's name as a scope writes it."""
    return f"{scope}___{name}" if scope else name


def split_scope(name: str) -> tuple[str, str]:
    """The scope of a document's name, and the rest of it."""
    found = _SCOPED.fullmatch(name)
    return (found[1], found[2]) if found else ("", name)


def job_note(kind: str, job_id: JobId) -> str:
    """The name of a job's document of the kind `good` or `forced`."""
    return f"{kind}-{slug(*job_id)}"


def digest_note(kind: str, digest: str) -> str:
    """How the names of a digest's documents of the kind `pass` or `withdrawn` start."""
    return f"{kind}-{digest[7:39]}"


class Records:
    """A scope's records. It also reads the passes and last good results of the real nights.

    A document that is damaged, or of a newer format, counts as absent. It is warned of and noted in `unreadable`.
    """

    def __init__(self, documents: Documents, scope: str, warn: Warn = lambda _: None) -> None:
        self.documents, self.scope, self.warn = documents, scope, warn
        self.unreadable: dict[str, bytes] = {}
        self.warnings: list[str] = []
        self._listing: Memo[set[str]] = Memo()

    def scoped(self, scope: str) -> "Records":
        """The records of another scope, from the same listing."""
        other = Records(self.documents, scope, self.warn)
        other._listing, other.unreadable, other.warnings = self._listing, self.unreadable, self.warnings
        return other

    @property
    def names(self) -> set[str]:
        """The documents of all scopes, as they were first listed, with those written here since."""
        return self._listing((), lambda: set(self.documents.names()))

    def refresh(self) -> None:
        """Lists the documents again, to see what other machines have done."""
        self._listing = Memo()

    def read(self, kind: type[V], name: str) -> V | None:
        """The scope's document of that name, if there is one."""
        return self._read(kind, in_scope(self.scope, name))

    def _read(self, kind: type[V], name: str) -> V | None:
        data = None
        try:
            data = self.documents.get(name)
            return None if data is None else kind.parse(data, f"the record {name}")
        except (TransientError, LoginRefused):
            raise
        except NightlyError as error:
            if name not in self.unreadable:
                self.unreadable[name] = data or b""
                self.warnings.append(f"{error}; going on without {name}")
                self.warn(self.warnings[-1])
            return None

    def _read_listed(self, kind: type[V], *names: str) -> V | None:
        return next((found for name in names if name in self.names and (found := self._read(kind, name))), None)

    def read_all(self, kind: type[V], names: Iterable[str]) -> dict[str, V]:
        """Those of the scope's documents that exist, by name."""
        wanted = list(names)
        found = stop.in_parallel(lambda name: self.read(kind, name), wanted)
        return {name: document for name, document in zip(wanted, found, strict=True) if document}

    def write(self, name: str, document: Versioned, attachment: Path | None = None) -> None:
        """Stores a document in the scope, with one attached file at most."""
        name = in_scope(self.scope, name)
        self.documents.put(name, document.model_dump_json().encode(), attachment)
        self.names.add(name)

    def named(self, prefix: str) -> list[str]:
        """The scope's document names that start with the prefix."""
        start, skipped = in_scope(self.scope, prefix), len(in_scope(self.scope, ""))
        return sorted(
            name[skipped:] for name in list(self.names) if name.startswith(start) and "___" not in name[skipped:]
        )

    def scopes(self) -> set[str]:
        """Every scope that has a document, and the real nights' empty one."""
        return {"", *(split_scope(name)[0] for name in list(self.names))}

    def dates(self) -> list[str]:
        """The recorded nights, oldest first."""
        names = [*self.named("lock-"), *self.named("run-")]
        return sorted({date for name in names if re.fullmatch(r"\d{8}", date := name.split("-")[1])})

    def save_lock(self, lock: Lock) -> None:
        """Makes this the lock of its night."""
        if self._stored_lock(lock.date) != lock:
            self.write(f"lock-{lock.date}", lock)

    def _stored_lock(self, date: str) -> Lock | None:
        return self._read_listed(Lock, in_scope(self.scope, f"lock-{date}"))

    def lock(self, date: str) -> Lock:
        """The lock that a night began with. An unknown night is an error."""
        return self._stored_lock(date) or self.night(date).lock

    def add_run(self, record: Record) -> None:
        """Stores a run that has ended, under a new name."""
        self.write(f"run-{record.lock.date}-{uuid.uuid4().hex[:8]}-0", record)

    def _bundle_name(self, date: str) -> str:
        """It changes with the night's runs, so a bundle that lacks one is never read."""
        return f"night-{date}-{fingerprint(self.named(f'run-{date}-'), 16)}"

    def _bundle(self, date: str) -> NightBundle | None:
        return self._read_listed(NightBundle, in_scope(self.scope, self._bundle_name(date)))

    def named_runs(self, date: str) -> dict[str, Record]:
        """The records of a night's runs, by their documents' names."""
        return bundle.runs if (bundle := self._bundle(date)) else self.read_all(Record, self.named(f"run-{date}-"))

    def runs(self, date: str) -> list[Record]:
        """The records of a night's runs."""
        return list(self.named_runs(date).values())

    def bundle(self, date: str) -> None:
        """Stores a night of many runs as one document, once they have all ended."""
        names, name = self.named(f"run-{date}-"), self._bundle_name(date)
        if len(names) >= _WORTH_BUNDLING and in_scope(self.scope, name) not in self.names:
            runs = self.read_all(Record, names)
            if len(runs) == len(names) and not any(run.is_alive(now()) for run in runs.values()):
                self.write(name, NightBundle(lock=self.lock(date), runs=runs))

    def find_night(self, date: str) -> Record | None:
        """A night with all its runs merged, or None if nothing of it can be read."""
        if bundle := self._bundle(date):
            return merge(bundle.lock, bundle.runs.values())
        runs = self.runs(date)
        lock = self._stored_lock(date) or (max(runs, key=lambda run: run.updated).lock if runs else None)
        return merge(lock, runs) if lock else None

    def night(self, date: str) -> Record:
        """A night with all its runs merged. An unknown night is an error."""
        if night := self.find_night(date):
            return night
        if date in self.dates():
            raise NightlyError(f"no record of night {date} can be read")
        day = re.sub(r"^20(?=\d\d-)|-", "", date)[:6]
        same_day, newest = [known for known in self.dates() if known.startswith(day)], self.dates()[-7:]
        advice = f"that day has {', '.join(same_day)}" if same_day else f"the newest are {', '.join(newest) or 'none'}"
        raise UsageError(f"unknown night {date!r}: it never ran or was pruned; {advice} (names are YYMMDDHH, in UTC)")

    def nights(self, count: int | None = None) -> list[Record]:
        """The newest nights, oldest first."""
        return [night for night in stop.in_parallel(self.find_night, self.dates()[-(count or 0) :]) if night]

    def last_good(self, job_id: JobId) -> LastGood | None:
        """A job's last good result in the real nights, which is also what a pull request is compared with."""
        return self._read_listed(LastGood, job_note("good", job_id))

    def last_good_now(self, job_id: JobId) -> LastGood | None:
        """A job's last good result in this scope, read afresh, since another machine may have written it."""
        return self.read(LastGood, job_note("good", job_id))

    def all_last_good(self) -> list[LastGood]:
        """The scope's last good result of each job."""
        return list(self.read_all(LastGood, self.named("good-")).values())

    def save_last_good(self, good: LastGood) -> None:
        """Replaces a job's last good result."""
        self.write(job_note("good", good.result.job_id), good)

    def forced(self, job_id: JobId) -> Forced | None:
        """A job's last forced build that passed, in this scope or in the real nights."""
        name = job_note("forced", job_id)
        notes = (self._read_listed(Forced, stored) for stored in {in_scope(self.scope, name), name})
        return max(filter(None, notes), key=lambda note: note.written, default=None)

    def is_withdrawn(self, digest: str | None) -> bool:
        """Whether a rollback had taken this digest back when the documents were listed."""
        return bool(digest and digest_note("withdrawn", digest) in self.names)

    def is_withdrawn_now(self, digest: str) -> bool:
        """Whether a rollback has taken this digest back, asked afresh."""
        return self.documents.get(digest_note("withdrawn", digest)) is not None

    def withdraw(self, digest: str) -> None:
        """Takes a digest back, for every cell and scope."""
        self.scoped("").write(digest_note("withdrawn", digest), Withdrawal(written=now()))

    def remembered(self, digest: str, definition: str) -> CheckResult | None:
        """The verdict of a check that this digest has passed before."""
        name = f"{digest_note('pass', digest)}-{definition}"
        found = self._read_listed(Pass, in_scope(self.scope, name), name)
        return found.outcome if found else None

    def remember(self, digest: str, definition: str, outcome: CheckResult) -> None:
        """Notes that a digest has passed a check."""
        self.write(f"{digest_note('pass', digest)}-{definition}", Pass(outcome=outcome))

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
