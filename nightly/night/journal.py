"""Keeps a run's record in the store up to date, so that a kill loses next to nothing."""

import contextlib
import uuid
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from nightly.config.lock import Lock
from nightly.records import kinds
from nightly.records.merging import merge
from nightly.records.record import JobId, Record, Result, Shard
from nightly.records.records import Records
from nightly.support import retry, stop
from nightly.support.errors import NightlyError, TransientError, logger, only_warning
from nightly.support.files import write_atomic
from nightly.support.stop import Once

_CELLS_A_DOCUMENT = 10  # a document is written whole each time, so with one for all, uploads would grow as a square
_LAST_WRITE = 3.0  # after a signal; GitHub allows 7.5 s in all


@dataclass
class _Document:
    """The part of a run's record that some of its cells share."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    results: dict[JobId, Result] = field(default_factory=dict)
    attempts: list[Result] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)
    edition: int = 0
    begun: int = 0  # writes
    ended: int = 0
    writing: Once[None] = field(default_factory=Once)

    def is_worth_keeping(self, attempt: Result) -> bool:
        """Whether an attempt says anything that its job's result does not."""
        own = self.results.get(attempt.job_id)
        if own is attempt or (own and own.good and own.digest == attempt.digest):
            return False
        return attempt.worked or bool(attempt.tags)


class Journal:
    """The results, attempts and warnings of one run. Until it is opened, it stores nothing."""

    def __init__(self, records: Records, lock: Lock) -> None:
        self._records, self._lock = records, lock
        self._documents: dict[int, _Document] = defaultdict(_Document)
        self._cells: dict[str, int] = {}
        self._warnings: list[str] = []
        self._is_open = self._is_running = False

    def _of(self, cell: str) -> _Document:
        return self._documents[self._cells.setdefault(cell, len(self._cells)) // _CELLS_A_DOCUMENT]

    def runs(self) -> list[Record]:
        """The run as it stands."""
        return list(map(self._record, self._documents.values()))

    def _record(self, document: _Document) -> Record:
        return Record(
            lock=self._lock,
            run=document.name,
            images=list(document.results.values()),
            attempts=list(filter(document.is_worth_keeping, list(document.attempts))),
            shards=list(document.shards),
            warnings=list(dict.fromkeys([*self._lock.warnings, *self._warnings])),
            running=self._is_running and bool(document.results),  # no later run could finish a shard that is killed
        )

    def open(self, warnings: list[str]) -> None:
        """Stores the results so far, which tell a prune what to leave and `--failed` what to do."""
        self._warnings, self._is_running = warnings, True
        self.save_all()
        self._is_open = True

    def set(self, results: Iterable[Result]) -> None:
        """Makes these their jobs' results. What they replace stays among the attempts."""
        for result in results:
            self._of(result.cell).results[result.job_id] = result

    def add_attempt(self, result: Result) -> None:
        """Takes a result that may still be under way."""
        self._of(result.cell).attempts.append(result)

    def add_shard(self, shard: Shard) -> None:
        """Takes a shard that has ended."""
        self._of(shard.cell).shards.append(shard)

    def announce(self, intent: Result) -> None:
        """Stores a result with the tags that it is about to get, or raises."""
        self.add_attempt(intent)
        self._save(self._of(intent.cell))

    def save(self, result: Result) -> None:
        """Stores a result that took work, if it can. The last write says so, if a fault lasts."""
        if self._is_open and result.worked and not stop.requested():
            with contextlib.suppress(NightlyError, OSError, stop.Interrupted), retry.quick_tries():
                self._save(self._of(result.cell))

    def save_all(self) -> None:
        """Stores the run as it stands, or raises."""
        stop.in_parallel(self._save, list(self._documents.values()))

    def _save(self, document: _Document) -> None:
        """Waits for a write that begins after this call. Those who wait together share it."""
        begun = document.begun
        while document.ended <= begun:
            document.writing(document.ended, lambda: self._write(document))

    def _write(self, document: _Document) -> None:
        number = document.begun = document.begun + 1
        record, name = self._record(document), f"{self._lock.date}-{document.name}"
        try:
            self._records.write(kinds.RUN, f"{name}-{document.edition}", record)
        except TransientError:
            raise
        except NightlyError:  # the tag may be immutable; readers take the newest edition
            document.edition += 1
            self._records.write(kinds.RUN, f"{name}-{document.edition}", record)
        document.ended = number

    def close(self, spare_folder: Path) -> None:
        """Stores the final record, or else leaves it in the spare folder."""
        self._is_running = False
        built = sum(result.seconds for run in self.runs() for result in run.images if result.digest)
        with stop.shielded(), retry.budget(retry.worth_waiting(built) if built else 0):
            writer = stop.spawn(self.save_all)
        with contextlib.suppress(stop.Interrupted):
            stop.first_done([writer])
        with stop.shielded():
            ended = stop.first_done([writer], _LAST_WRITE)
        if why := writer.exception() if ended else "no answer in time":
            path = spare_folder / f"record-{self._lock.date}-{self._documents[0].name}.json"
            logger.warning(f"could not store the record ({why}); it is in {path}, and `--failed` will store it anew")
            with only_warning("write the record"):
                write_atomic(path, merge(self._lock, self.runs()).model_dump_json())
