"""Gives an image that passed its tags. The digest stays the same."""

from collections import defaultdict

from nightly.plan.model import Job
from nightly.run.context import Run
from nightly.run.survey import refusal
from nightly.store.record import LastGood, Place, Result, now
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.once import Once


class Promoter:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._tagged: Once[bool] = Once()
        self._holders: dict[tuple[str, str], list[Place]] = defaultdict(list)
        for job in run.plan.jobs.values():
            for tag in job.moving_tags:
                self._holders[job.name, tag].append(job.place)

    def promote(self, job: Job, result: Result, digest: str) -> None:
        """Adds each tag to the result as soon as it is written."""
        store, lock = self._run.store, self._run.plan.lock

        def full(tag: str) -> str:
            return f"{store.images.name(job.name)}:{store.public_tag(tag)}"

        for tag in job.tags:
            self._tagged((job.name, tag, digest), lambda tag=tag: self._fix(job.name, tag, digest))  # type: ignore[misc]
            result.tags.append(full(tag))
        # The claim is written before a tag moves, so that even a kill in between leaves older nights no way in.
        previous = store.records.last_good_now(job.place)
        if previous and previous.is_newer_than(lock.time):
            if job.moving_tags:
                self._run.warn(f"the moving tags of {job.name} stay with the newer night {previous.date}")
            return
        spans = result.spans or (previous.spans if previous else [])
        good = LastGood(date=lock.date, time=lock.time, result=result, spans=spans, written=now())
        if not job.moving_tags:
            self._run.attempt("note the last good image", lambda: store.records.save_last_good(good))
            return
        store.records.save_last_good(good)
        for tag in job.moving_tags:
            if self._tagged((job.name, tag, digest), lambda tag=tag: self._move(job, tag, digest)):  # type: ignore[misc]
                result.tags.append(full(tag))
                result.moving_tags.append(full(tag))

    def _fix(self, image: str, tag: str, digest: str) -> bool:
        store = self._run.store
        current = store.images.digest(image, store.public_tag(tag))
        if current != digest:
            # Another machine can have taken the tag in the hours since the survey.
            if current and store.registry and not store.scope and not self._run.options.force:
                raise NightlyError(refusal((f"{store.images.name(image)}:{tag}",)))
            store.images.tag(image, digest, store.public_tag(tag))
        return True

    def _move(self, job: Job, tag: str, digest: str) -> bool:
        store = self._run.store
        others = [place for place in self._holders[job.name, tag] if place != job.place]
        if any(
            good and good.is_newer_than(self._run.plan.lock.time)
            for good in stop.in_parallel(store.records.last_good_now, others)
        ):
            return False
        if store.images.digest(job.name, store.public_tag(tag)) != digest:
            store.images.tag(job.name, digest, store.public_tag(tag))
        return True
