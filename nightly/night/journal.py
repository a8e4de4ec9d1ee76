"""Keeps a run's record in the store up to date, so that a kill loses next to nothing."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

from nightly.config.lock import Lock
from nightly.night.observer import Warnings
from nightly.plan.model import Job
from nightly.store.record import Record, Result, lane_times
from nightly.store.records import Records
from nightly.support import stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.failures import only_warning
from nightly.support.files import write_atomic

_GATHER = 1.0  # results that come within this time share one write
_LAST_WRITE = 3.0  # after a signal; GitHub allows 7.5 s in all


class Journal:
    """The results and warnings of one run. Until it is opened, it stores nothing."""

    def __init__(self, records: Records, lock: Lock, jobs: Iterable[Job], run_id: str, warn: Warnings) -> None:
        self._records, self._lock, self._run_id, self.warn = records, lock, run_id, warn
        self._results = {job.id: job.blank_result() for job in jobs}
        self._changed = False
        self._closed: Future[None] = Future()
        self._writer: Future[None] | None = None
        self._edition = 0

    def record(self) -> Record:
        """The run as it stands."""
        images = list(self._results.values())
        running = bool(self._writer) and not self._closed.done()
        return Record(
            lock=self._lock, images=images, lanes=lane_times(images), warnings=self.warn.texts, running=running
        )

    def open(self) -> None:
        """Stores the list of work and then the lock, so that a stored lock always comes with what `--failed` needs."""
        self._write(self.record().model_copy(update={"running": True}))
        self._records.save_lock(self._lock)
        self._writer = stop.spawn(self._keep_up)

    def update(self, result: Result) -> None:
        """Takes a job's newest result."""
        self._results[result.job_id] = result
        self._changed = True

    def _keep_up(self) -> None:
        with stop.shielded():
            while not stop.first_done([self._closed], _GATHER):
                if self._changed:
                    self._changed = False
                    with contextlib.suppress(NightlyError, OSError):  # the last write says so, if it lasts
                        self._write(self.record())
            self._write(self.record())

    def _write(self, record: Record) -> None:
        name = f"run-{self._lock.date}-{self._run_id}"
        try:
            self._records.write(f"{name}-{self._edition}", record)
        except TransientError:
            raise
        except NightlyError:  # the tag may be immutable; readers merge editions as they merge runs
            self._edition += 1
            self._records.write(f"{name}-{self._edition}", record)

    def close(self, spare_folder: Path) -> Record:
        """Stores the final record, or else leaves it in the spare folder, and gives it."""
        self._closed.set_result(None)
        if writer := self._writer:
            with contextlib.suppress(stop.Interrupted):
                stop.first_done([writer])
            with stop.shielded():
                ended = stop.first_done([writer], _LAST_WRITE)
            if why := writer.exception() if ended else "no answer in time":
                path = spare_folder / f"record-{self._lock.date}-{self._run_id}.json"
                self.warn(f"could not store the record ({why}); it is in {path}, and `--failed` will store it anew")
                with only_warning(self.warn, "write the record"):
                    write_atomic(path, self.record().model_dump_json())
        return self.record()
