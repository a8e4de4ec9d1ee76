"""Gives an image that passed its tags. The digest stays the same."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nightly.plan.model import Job, Plan
from nightly.store.record import JobId, LastGood, Result, now
from nightly.store.store import Store
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.failures import Warn, only_warning
from nightly.support.once import Memo


class WrittenTag(NamedTuple):
    """A public tag that now names the image."""

    reference: str
    moves: bool


def tag_is_taken(reference: str) -> str:
    """The message for a dated tag that may not be replaced."""
    return (
        f"{reference} already names another image; put ${{{{ date }}}} in the tag or choose another --date, or --force"
    )


class Publisher:
    """Tags the images of one plan."""

    def __init__(self, store: Store, plan: Plan, warn: Warn) -> None:
        self._store, self._lock, self._warn = store, plan.lock, warn
        self._written: Memo[bool] = Memo()  # cells that share an image may share its tags
        self._sharing: dict[tuple[str, str], list[JobId]] = defaultdict(list)
        for job in plan.jobs.values():
            for tag in job.moving_tags:
                self._sharing[job.name, tag].append(job.id)

    def publish(self, job: Job, result: Result, digest: str, replace: bool) -> Iterator[WrittenTag]:
        """Writes the dated tags, notes the image as the last good one, then moves the moving tags.

        Each tag is yielded as soon as it is written. `replace` lets a dated tag leave another image.
        """
        dated = [self._store.public_reference(job.name, tag) for tag in job.tags]
        for tag, reference in zip(job.tags, dated, strict=True):
            self._written((job.name, tag, digest), functools.partial(self._write_dated, job.name, tag, digest, replace))
            yield WrittenTag(reference, moves=False)
        # The note comes before a tag moves, so that even a kill in between leaves older nights no way in.
        if not self._note_last_good(job, result.updated(tags=dated)):
            return
        for tag in job.moving_tags:
            if self._written((job.name, tag, digest), functools.partial(self._move, job, tag, digest)):
                yield WrittenTag(self._store.public_reference(job.name, tag), moves=True)

    def _write_dated(self, image: str, tag: str, digest: str, replace: bool) -> bool:
        store = self._store
        current = store.images.digest(image, store.public_tag(tag))
        if current != digest:
            # Another machine can have taken the tag in the hours since the night began.
            if current and store.guards_dated_tags and not replace:
                raise NightlyError(tag_is_taken(store.public_reference(image, tag)))
            store.images.tag(image, digest, store.public_tag(tag))
        return True

    def _note_last_good(self, job: Job, result: Result) -> bool:
        """Says whether this is the newest night that has passed for the job."""
        records, lock = self._store.records, self._lock
        previous = records.last_good_now(job.id)
        if previous and previous.is_newer_than(lock.time):
            if job.moving_tags:
                self._warn(f"the moving tags of {job.name} stay with the newer night {previous.date}")
            return False
        spans = result.spans or (previous.spans if previous else [])
        good = LastGood(date=lock.date, time=lock.time, result=result, spans=spans, written=now())
        if job.moving_tags:
            records.save_last_good(good)
        else:
            with only_warning(self._warn, "note the last good image"):
                records.save_last_good(good)
        return True

    def _move(self, job: Job, tag: str, digest: str) -> bool:
        store = self._store
        others = [job_id for job_id in self._sharing[job.name, tag] if job_id != job.id]
        rivals = stop.in_parallel(store.records.last_good_now, others)
        if any(good and good.is_newer_than(self._lock.time) for good in rivals):
            return False
        if store.images.digest(job.name, store.public_tag(tag)) != digest:
            store.images.tag(job.name, digest, store.public_tag(tag))
        return True
