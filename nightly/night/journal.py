"""Keeps a run's record in the store up to date, so that a kill loses next to nothing."""

import contextlib
from concurrent.futures import Future
from pathlib import Path

from nightly.night.choosing import Work
from nightly.records import kinds
from nightly.records.record import JobId, Record, Result, Shard, lane_times
from nightly.records.records import Records
from nightly.support import retry, stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError, TransientError, logger, only_warning
from nightly.support.files import write_atomic

_GATHER = 1.0  # results that come within this time share one write
_SHARE_OF_JOBS = 0.1  # news of fewer waits for more,
_SECONDS_A_JOB = 5.0  # but only for this long
_LAST_WRITE = 3.0  # after a signal; GitHub allows 7.5 s in all


class Journal:
    """The results and warnings of one run. Until it is opened, it stores nothing."""

    def __init__(self, records: Records, work: Work, run_id: str, warnings: list[str]) -> None:
        self._records, self._lock, self._amends = records, work.plan.lock, work.amends
        self._supporting, self._run_id, self._warnings = work.supporting, run_id, warnings
        self._results = {job.id: job.blank_result() for job in work.jobs}
        self._only_sharded = work.only_sharded
        self._shards: list[Shard] = []
        self._unwritten: set[JobId] = set()
        self._closed: Future[None] = Future()
        self._writer: Future[None] | None = None
        self._edition = 0

    def record(self) -> Record:
        """The run as it stands."""
        images = [result for result in self._results.values() if result.job_id not in self._only_sharded]
        return Record(
            lock=self._lock,
            images=images,
            shards=list(self._shards),
            lanes=lane_times(images),
            warnings=list(dict.fromkeys([*self._lock.warnings, *self._warnings])),
            running=not (self._closed.done() or self._only_sharded),  # no later run could finish a shard that is killed
            amends=self._amends,
        )

    def open(self) -> None:
        """Stores the list of work, which tells a prune what to leave and `--failed` what to do, and then the lock."""
        self._write()
        if not self._amends:
            self._records.save_lock(self._lock)
        self._writer = stop.spawn(self._keep_up)

    def update(self, result: Result) -> None:
        """Takes a job's newest result."""
        self._results[result.job_id] = result
        self._unwritten.add(result.job_id)

    def add_shard(self, shard: Shard) -> None:
        """Takes a shard that has ended."""
        self._shards.append(shard)
        self._unwritten.add(JobId(shard.cell, shard.image))

    def _keep_up(self) -> None:
        """Writes the whole record each time, so a large one waits for more news, or uploads would grow as a square."""
        with stop.shielded():
            written, size = now(), len(self._results)
            while not stop.first_done([self._closed], _GATHER):
                overdue = (now() - written).total_seconds() > size * _SECONDS_A_JOB
                if self._unwritten and (overdue or len(self._unwritten) >= size * _SHARE_OF_JOBS):
                    written, self._unwritten = now(), set()
                    with contextlib.suppress(NightlyError, OSError):  # the last write says so, if it lasts
                        self._write()
            built = sum(result.seconds for result in self._results.values() if result.digest)
            with retry.budget(retry.worth_waiting(built) if built else 0):
                self._write()

    def _write(self) -> None:
        record = self.record()
        record.images = [result for result in record.images if result.job_id not in self._supporting]
        name = f"{self._lock.date}-{self._run_id}"
        try:
            self._records.write(kinds.RUN, f"{name}-{self._edition}", record)
        except TransientError:
            raise
        except NightlyError:  # the tag may be immutable; readers merge editions as they merge runs
            self._edition += 1
            self._records.write(kinds.RUN, f"{name}-{self._edition}", record)

    def close(self, spare_folder: Path) -> None:
        """Stores the final record, or else leaves it in the spare folder."""
        self._closed.set_result(None)
        if writer := self._writer:
            with contextlib.suppress(stop.Interrupted):
                stop.first_done([writer])
            with stop.shielded():
                ended = stop.first_done([writer], _LAST_WRITE)
            if why := writer.exception() if ended else "no answer in time":
                path = spare_folder / f"record-{self._lock.date}-{self._run_id}.json"
                logger.warning(
                    f"could not store the record ({why}); it is in {path}, and `--failed` will store it anew"
                )
                with only_warning("write the record"):
                    write_atomic(path, self.record().model_dump_json())
