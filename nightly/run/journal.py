"""Keeps a run's record in the store up to date, so that a kill loses next to nothing."""

import contextlib
import threading
from concurrent.futures import wait

from nightly.run.context import Run
from nightly.run.survey import blank_result
from nightly.store.record import Record, Result, lane_times, now
from nightly.support import stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.files import write_atomic
from nightly.support.secrets import redact

_GATHER = 1.0  # results that come within this time share one write
_LAST_WRITE = 3.0  # after a signal; GitHub allows 7.5 s in all


class Journal:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.results = {job.place: blank_result(job) for job in run.jobs}
        self._changed, self._closed = threading.Event(), threading.Event()
        self._writing = threading.Lock()
        self._edition = 0

    def record(self) -> Record:
        images = list(self.results.values())
        running = not self._closed.is_set()
        return Record(
            lock=self._run.plan.lock,
            images=images,
            lanes=lane_times(images),
            warnings=self._run.warnings,
            running=running,
        )

    def open(self) -> None:
        """The list of work goes first, so that a stored lock always comes with what `--failed` needs."""
        self._write()
        self._run.store.records.save_lock(self._run.plan.lock)
        stop.spawn(self._keep_up)

    def update(self, result: Result, finished: bool = True) -> None:
        result.reason = redact(result.reason)
        result.finished = now() if finished else None
        self.results[result.place] = result.model_copy(update={"tags": list(result.tags)})
        self._changed.set()

    def _keep_up(self) -> None:
        while self._changed.wait() and not self._closed.wait(_GATHER):
            self._changed.clear()
            with contextlib.suppress(NightlyError, OSError):  # the last write says so, if it lasts
                self._write()

    def _write(self) -> None:
        name = f"run-{self._run.plan.lock.date}-{self._run.id}"
        with self._writing:
            try:
                self._run.store.records.write(f"{name}-{self._edition}", self.record())
            except TransientError:
                raise
            except NightlyError:  # the tag may be immutable; readers merge editions as they merge runs
                self._edition += 1
                self._run.store.records.write(f"{name}-{self._edition}", self.record())

    def close(self) -> Record:
        self._closed.set()
        self._changed.set()
        last = stop.spawn(stop.shielded()(self._write))
        with contextlib.suppress(stop.Interrupted, NightlyError, OSError):
            stop.result(last)
        if not wait([last], _LAST_WRITE).done or last.exception():
            path = self._run.state.logs / f"record-{self._run.plan.lock.date}-{self._run.id}.json"
            why = last.exception() if last.done() else "no answer in time"
            self._run.warn(f"could not store the record ({why}); it is in {path}, and `--failed` will store it anew")
            self._run.attempt("write the record", lambda: write_atomic(path, self.record().model_dump_json()))
        return self.record()
