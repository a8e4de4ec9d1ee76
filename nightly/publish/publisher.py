"""Gives an image that passed its tags. The digest stays the same."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nightly.plan.model import Job, Plan
from nightly.publish.mirrors import Mirrors
from nightly.publish.reconcile import reconcile_tags
from nightly.publish.signing import Signer
from nightly.records import kinds
from nightly.records.notes import Forced
from nightly.records.record import JobId, LastGood, Result
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError
from nightly.support.log import logger, only_warning
from nightly.support.once import Once
from nightly.support.reference import tag_of

WITHDRAWN = "a rollback withdrew this image; a new commit, or --force, builds another"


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

    def __init__(self, store: Store, plan: Plan) -> None:
        self._store, self._lock = store, plan.lock
        config = plan.project.config
        # A pull request's image must not carry the project's signature.
        self._signer = Signer(config.sign.key) if config.sign and store.registry and not store.scope else None
        self._mirrors = Mirrors(config.mirrors, store)
        self._written: Once[bool] = Once()  # cells that share an image may share its tags
        self._claims: dict[JobId, LastGood] = {}
        self._sharing: dict[tuple[str, str], list[JobId]] = defaultdict(list)  # by image and moving tag
        for job in plan.jobs.values():
            for tag in job.moving_tags:
                self._sharing[job.name, tag].append(job.id)

    def prepare(self) -> None:
        """Raises if images could not be signed."""
        if self._signer:
            self._signer.check()

    def adopt_forced(self, job: Job, own_tag: str, forced: Forced) -> None:
        """Gives a forced build that has passed its key's tag, and has later builds start from its layers."""
        if self._store.scope != kinds.BISECT_SCOPE:  # its later trials have to be built as the nights build
            self._store.records.write(kinds.FORCED, kinds.job_id(job.id), forced)
        self._store.images.tag(job.name, forced.digest, self._store.own_tags(own_tag)[0])

    def publish(self, job: Job, result: Result, digest: str, *, replace: bool) -> Iterator[WrittenTag]:
        """Signs the image, writes the dated tags, notes the image as the last good one, then moves the moving tags.

        Each tag is yielded as soon as it is written. `replace` lets a dated tag leave another image.
        """
        store = self._store
        if self._signer and store.registry:
            self._signer.sign(store.registry.repository(job.name), digest)
        for tag in job.tags:
            write = functools.partial(self._write_dated, job.name, tag, digest, replace=replace)
            self._written((job.name, tag, digest), write)
            yield WrittenTag(store.public_reference(job.name, tag), moves=False)
        # The note comes before a tag moves, so that even a kill in between leaves older nights no way in.
        if not self._note_last_good(job, result):
            return
        for tag in job.moving_tags:
            if self._written((job.name, tag, digest), functools.partial(self._move, job, tag, digest)):
                yield WrittenTag(store.public_reference(job.name, tag), moves=True)

    def mirror(self, job: Job) -> None:
        """Copies a job's tags, and the images that they name, to the mirrors."""
        self._mirrors.follow(job.name, [*job.tags, *job.moving_tags])

    def catch_up_mirrors(self, jobs: Sequence[Job], earlier: Sequence[Result]) -> None:
        """Gives the mirrors what they missed while they were down. `earlier` are the jobs' previous good results."""
        for image in dict.fromkeys(job.name for job in jobs):
            moving = [tag for job in jobs if job.name == image for tag in job.moving_tags]
            replaced = [tag_of(tag) for result in earlier if result.image == image for tag in result.tags]
            self._mirrors.catch_up(image, [*moving, *replaced])

    def reconcile_tags(self) -> None:
        """Mends whatever another machine's writes made of this run's. Call it once the run's record is stored."""
        sharing = {other for ids in self._sharing.values() if self._claims.keys() & ids for other in ids}
        reconcile_tags(self._store, list(self._claims.values()), sharing)

    def _write_dated(self, image: str, tag: str, digest: str, *, replace: bool) -> bool:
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
        if previous and self._is_newer(previous):
            if job.moving_tags:
                logger.warning(f"the moving tags of {job.name} stay with the newer night {previous.date}")
            return False
        if previous and previous.has_wrong_clock:
            logger.warning(
                f"night {previous.date} ran on a machine whose clock was ahead, so it does not count as newer"
            )
        good = LastGood(date=lock.date, time=lock.time, result=result.model_copy(), written=now())
        good.spans = result.spans or (previous.spans if previous else [])  # a reused image had no build to time
        good.result.tags = [self._store.public_reference(job.name, tag) for tag in job.tags]
        good.result.moving_tags = [self._store.public_reference(job.name, tag) for tag in job.moving_tags]
        self._claims[job.id] = good
        if job.moving_tags:  # they must not move without the note
            records.save_last_good(good)
        else:
            with only_warning("note the last good image"):
                records.save_last_good(good)
        return True

    def _is_newer(self, good: LastGood) -> bool:
        return good.is_newer_than(self._lock.time) and not self._store.records.is_withdrawn(good.result.digest)

    def _move(self, job: Job, tag: str, digest: str) -> bool:
        """Moves a tag, unless another cell that shares it has passed in a newer night."""
        store = self._store
        others = [job_id for job_id in self._sharing[job.name, tag] if job_id != job.id]
        if any(good and self._is_newer(good) for good in stop.in_parallel(store.records.last_good_now, others)):
            return False
        if store.images.digest(job.name, store.public_tag(tag)) != digest:
            store.images.tag(job.name, digest, store.public_tag(tag))
        return True
