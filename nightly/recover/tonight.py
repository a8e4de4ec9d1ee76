"""A run's lock, results and warnings, as recovery changes them."""

from collections.abc import Iterable

from nightly.night.choosing import Work
from nightly.records.record import JobId, Record, Result, lane_times
from nightly.records.records import Records
from nightly.support.clock import now


class Tonight:
    """Starts from the record of a run that has ended, and ends as the record that `build` prints."""

    def __init__(self, records: Records, work: Work, record: Record, warnings: list[str]) -> None:
        self._records, self._record, self.work = records, record, work
        self.lock = record.lock
        self.results = {result.job_id: result for result in record.images}
        self.cells = {result.cell for result in record.images}
        self._warnings = warnings
        self._additions: dict[JobId, Result] = {}

    def whole_night(self) -> Record:
        """The night as all its runs have stored it by now, on any machine."""
        self._records.refresh()
        return self._records.find_night(self.lock.date) or self.record()

    def take(self, run: Record, job_ids: Iterable[JobId]) -> None:
        """Takes over the warnings of a further run, and its results for these jobs."""
        self.results |= {job_id: result for job_id in job_ids if (result := run.find(job_id))}
        self._record = self._record.model_copy(update={"warnings": [*self._record.warnings, *run.warnings]})

    def add_to(self, result: Result, **fields: object) -> None:
        """Adds to a result that is stored already, which may be another run's."""
        self._additions[result.job_id] = self._additions.get(result.job_id, result).updated(**fields)
        if (own := self.results.get(result.job_id)) and own.key == result.key:
            self.results[result.job_id] = own.updated(**fields)

    def save(self) -> None:
        """Stores the additions and the warnings as one more run of the night."""
        if not (self._additions or self._warnings):
            return
        night = self.whole_night()
        keys = {result.job_id: result.key for result in night.images}
        images = [new.updated(finished=now()) for new in self._additions.values() if keys.get(new.job_id) == new.key]
        if images or not set(self._warnings) <= set(night.warnings):
            self._records.add_run(Record(lock=night.lock, images=images, warnings=self._warnings, amends=True))
        self._additions.clear()

    def record(self) -> Record:
        """The run as it stands."""
        images, warnings = list(self.results.values()), list(dict.fromkeys([*self._record.warnings, *self._warnings]))
        changed = {"lock": self.lock, "images": images, "lanes": lane_times(images), "warnings": warnings}
        return self._record.model_copy(update=changed)
