"""Reads and writes the documents of nights, verdicts and logs. `History` says what follows from them.

A registry has no locks, so every run writes a document of its own, and a reader merges them.
"""

import gzip
import re
import tempfile
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from nightly.config.lock import Lock, Versioned
from nightly.records import kinds, legacy
from nightly.records.cases import explained
from nightly.records.documents import Documents
from nightly.records.kinds import Case, Kind, NightBundle, Retag, StoredVerdict, Withdrawal, in_scope, split_scope
from nightly.records.listing import Listing
from nightly.records.merging import merge
from nightly.records.queries import Latest, latest_results
from nightly.records.record import CheckResult, JobId, LastGood, Record, Result
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import LoginRefused, NightlyError, TransientError, UsageError, logger, unknown
from nightly.support.stop import Once
from nightly.support.text import fingerprint

V = TypeVar("V", bound=Versioned)

LOG_ENDS = 4 << 20  # a stored log keeps this much of its start, and of its end
_WORTH_BUNDLING = 3  # runs in a night
_LOOK_BACK = 30  # nights


class Records:
    """A scope's records. It also reads the verdicts of the real nights.

    A document that is damaged, or of a newer format, counts as absent. It is warned of and noted in `unreadable`.
    """

    def __init__(self, documents: Documents, scope: str) -> None:
        self.documents, self.scope = documents, scope
        self.unreadable: dict[str, bytes] = {}
        self._listing: Once[Listing] = Once()
        self._cases: Once[Case | None] = Once()

    def scoped(self, scope: str) -> "Records":
        """The records of another scope, from the same listing."""
        other = Records(self.documents, scope)
        other._listing, other.unreadable = self._listing, self.unreadable
        return other

    @property
    def names(self) -> Listing:
        """The documents of all scopes, as they were first listed, with those written here since."""
        return self._listing((), lambda: Listing(self.documents.names()))

    def refresh(self) -> None:
        """Lists the documents again, to see what other machines have done."""
        self._listing, self._cases = Once(), Once()

    def list_all(self) -> list[str]:
        """Lists the documents again, and gives every name, which only a prune needs."""
        names = list(self.documents.names())
        self.refresh()
        self._listing((), lambda: Listing(names))
        return names

    def read(self, kind: Kind[V], document_id: str) -> V | None:
        """The scope's document, if there is one. It is asked for afresh."""
        return self._read(kind, in_scope(self.scope, kind.name(document_id)))

    def _read(self, kind: Kind[V], name: str) -> V | None:
        data = None
        try:
            data = self.documents.get(name)
            return None if data is None else kind.model.parse(data, f"the record {name}")
        except (TransientError, LoginRefused):
            raise
        except NightlyError as error:
            if name not in self.unreadable:
                self.unreadable[name] = data or b""
                logger.warning(f"{error}; going on without {name}")
            return None

    def _read_listed(self, kind: Kind[V], document_id: str, scope: str) -> V | None:
        """Spends no request on a document that the listing lacks."""
        name = in_scope(scope, kind.name(document_id))
        return self._read(kind, name) if name in self.names else None

    def read_all(self, kind: Kind[V], names: Iterable[str] | None = None) -> dict[str, V]:
        """The scope's documents of a kind, by name: all of them, or those of these names that exist."""
        wanted = list(self.named(kind) if names is None else names)
        found = stop.in_parallel(lambda name: self._read(kind, in_scope(self.scope, name)), wanted)
        return {name: document for name, document in zip(wanted, found, strict=True) if document}

    def write(self, kind: Kind[V], document_id: str, document: V, attachment: Path | None = None) -> str:
        """Stores a document in the scope, with one attached file at most, and returns its stored name."""
        name = in_scope(self.scope, kind.name(document_id))
        self.documents.put(name, document.model_dump_json().encode(), attachment)
        self.names.add(name)
        return name

    def named(self, kind: Kind[V], id_start: str = "") -> list[str]:
        """The names, less the scope, of the scope's documents of a kind whose ids start so."""
        candidates = map(split_scope, self.names.starting(in_scope(self.scope, kind.name(id_start))))
        return [name for scope, name in candidates if scope == self.scope]

    def scopes(self) -> set[str]:
        """Every scope that has a document, and the real nights' empty one."""
        return {"", *self.names.nights}

    def dates(self) -> list[str]:
        """The recorded nights, oldest first."""
        return sorted(self.names.nights.get(self.scope, ()))

    def lock(self, date: str) -> Lock:
        """The lock that a night began with. An unknown night is an error."""
        return self._read_listed(kinds.LOCK, date, self.scope) or self.night(date).lock

    def add_run(self, record: Record) -> None:
        """Stores a run that has ended, under a new name."""
        self.write(kinds.RUN, f"{record.lock.date}-{uuid.uuid4().hex[:8]}-0", record)

    def add_retag(self, retag: Retag) -> None:
        """Stores which tags are about to go to which images. Under a new name, it is news to every prune."""
        self.write(kinds.RETAG, f"{retag.lock.date}-{uuid.uuid4().hex[:8]}", retag)

    def _run_names(self, date: str) -> list[str]:
        return self.named(kinds.RUN, f"{date}-")

    def _bundle_id(self, date: str) -> str:
        """It changes with the night's runs, so a bundle that lacks one is never read."""
        return f"{date}-{fingerprint(self._run_names(date), 16)}"

    def runs(self, date: str) -> NightBundle | None:
        """A night's lock and runs, or None if nothing of it can be read."""
        night = self._read_listed(kinds.NIGHT, self._bundle_id(date), self.scope)
        if not night:
            runs = self.read_all(kinds.RUN, self._run_names(date))
            locks = [run.lock for run in sorted(runs.values(), key=lambda run: run.updated)]
            locks += filter(None, [self._read_listed(kinds.LOCK, date, self.scope)])
            if not locks:
                return None
            night = NightBundle(lock=locks[-1], runs=runs)
        for run in night.runs.values():
            legacy.complete_run(run)
        return night

    def runs_back(self, dates: Iterable[str] | None = None) -> Iterator[NightBundle]:
        """These nights, or all, newest first. It reads one at a time, so a long history costs no memory."""
        return filter(None, map(self.runs, sorted(self.dates() if dates is None else dates, reverse=True)))

    def bundle(self, date: str) -> None:
        """Stores a night of many runs as one document, once they have all ended."""
        names, bundle_id = self._run_names(date), self._bundle_id(date)
        if len(names) < _WORTH_BUNDLING or kinds.NIGHT.name(bundle_id) in self.named(kinds.NIGHT):
            return
        night = self.runs(date)
        if night and len(night.runs) == len(names) and not any(run.is_alive(now()) for run in night.runs.values()):
            self.write(kinds.NIGHT, bundle_id, night)

    def merged(self, night: NightBundle) -> Record:
        """A night as one record, with the culprits that are known by now."""
        record = merge(night.lock, night.runs.values())
        record.images = explained(record.images, self.case)
        return record

    def find_night(self, date: str) -> Record | None:
        """A night with all its runs merged, or None if nothing of it can be read."""
        night = self.runs(date)
        return self.merged(night) if night else None

    def case(self, name: str) -> Case | None:
        """A bisection as the newest night that used it has left it."""

        def read() -> Case | None:
            editions = [stored for stored in self.named(kinds.CASE) if stored.endswith(name)]
            return self.read(kinds.CASE, kinds.parse(editions[-1])[2]) if editions else None

        return self._cases(name, read)

    def save_case(self, name: str, case: Case) -> None:
        """Stores a bisection under its night."""
        self.write(kinds.CASE, f"{case.night}-{name}", case)
        self._cases = Once()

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

    def night_with(self, cell: str, image: str | None, date: str | None) -> tuple[Record, list[Result]]:
        """The night of that date, or else the newest that has the cell and the image, with its results for those."""
        cells: set[str] = set()
        images: set[str] = set()
        for night in [self.night(date)] if date else map(self.merged, self.runs_back()):
            results = night.by_cell().get(cell, [])
            if wanted := [result for result in results if image in (None, result.image)]:
                return night, wanted
            cells.update(night.by_cell())
            images.update(result.image for result in results)
        if image and images:
            raise UsageError("--image: " + unknown("image", image, images))
        if not cells and self.unreadable:
            raise self.none_readable()
        raise UsageError(unknown("cell", cell, cells) + (f" (in night {date})" if date else ""))

    def none_readable(self) -> NightlyError:
        """The error for records of which not one night can be read."""
        return NightlyError(
            f"none of the records of {', '.join(self.dates()[-3:])} can be read; see the warnings above"
        )

    def save_last_good(self, good: LastGood) -> None:
        """Replaces the note of a job's newest image, which spares readers the nights before it."""
        self.write(kinds.GOOD, kinds.job_id(good.result.job_id), good)

    def withdraw(self, mark: str) -> None:
        """Takes an image, a build, a generation or a combination of commits back for good."""
        if kinds.withdrawal(mark) not in self.names:
            self.write(kinds.WITHDRAWN, kinds.digest_id(mark), Withdrawal(written=now()))

    def remembered(self, digest: str, definition: str) -> CheckResult | None:
        """The verdict of a check that this digest has passed before."""
        pass_id = kinds.pass_id(digest, definition)
        found = self._read_listed(kinds.PASS, pass_id, self.scope) or self._read_listed(kinds.PASS, pass_id, "")
        return found.outcome if found else None

    def remember(self, digest: str, definition: str, outcome: CheckResult) -> None:
        """Notes that a digest has passed a check."""
        self.write(kinds.PASS, kinds.pass_id(digest, definition), StoredVerdict(outcome=outcome))

    def failure(self, verdict_id: str) -> CheckResult | None:
        """The verdict of a check that an image has failed, and has not passed since."""
        found = self.read(kinds.FAIL, verdict_id) or self._read_listed(kinds.FAIL, verdict_id, "")
        return found.outcome if found and found.outcome.status != "passed" else None

    def failed_in(self, lane: str, verdict_id: str) -> bool:
        """Whether the listing has such a failure, from that lane."""
        is_listed = any(in_scope(scope, kinds.FAIL.name(verdict_id)) in self.names for scope in (self.scope, ""))
        failure = self.failure(verdict_id) if is_listed else None
        return failure is not None and failure.ran_in(lane)

    def note_verdict(self, verdict_id: str, outcome: CheckResult, lane: str) -> None:
        """Notes a failure, or the pass that ends one in the same lane."""
        failure = outcome if outcome.status != "passed" else self.failure(verdict_id)
        if failure and failure.ran_in(lane):
            self.write(kinds.FAIL, verdict_id, StoredVerdict(outcome=outcome))

    def save_log(self, log_id: str, log: Path) -> str:
        """Stores a log, or of a long one its start and its end, and returns its stored name."""
        with tempfile.NamedTemporaryFile() as packed, log.open("rb") as text:
            with gzip.open(packed.name, "wb", compresslevel=3) as written:
                written.write(text.read(LOG_ENDS))
                if (skipped := log.stat().st_size - 2 * LOG_ENDS) > 0:
                    written.write(f"\n[{skipped:,} bytes are only in the log on the machine that built]\n".encode())
                    text.seek(-LOG_ENDS, 2)
                written.write(text.read(LOG_ENDS))
            return self.write(kinds.LOG, log_id, Versioned(), Path(packed.name))

    def log(self, name: str) -> bytes:
        """A stored log."""
        with tempfile.NamedTemporaryFile() as packed:
            self.documents.download(name, Path(packed.name))
            return gzip.decompress(Path(packed.name).read_bytes())


def read_latest_results(records: Records, job_ids: Collection[JobId]) -> dict[JobId, Latest]:
    """The newest results of these jobs, reading back only as far as it takes."""
    nights: list[Record] = []
    unseen = set(job_ids)
    for date in reversed(records.dates()[-_LOOK_BACK:]):
        if unseen and (night := records.find_night(date)):
            nights.append(night)
            unseen -= {result.job_id for result in night.images if night.lock.time <= now()}
    return {job_id: latest for job_id, latest in latest_results(nights).items() if job_id in job_ids}
