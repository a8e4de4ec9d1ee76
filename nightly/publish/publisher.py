"""Gives a job's image that passed its tags, at once. The digest stays the same."""

import functools
from collections import defaultdict
from collections.abc import Collection

from nightly.plan.model import Job, Plan
from nightly.publish.reconcile import Reconciler
from nightly.publish.wanted import MAIN, History, Tag, last_good, wanted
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


def tag_is_taken(reference: str) -> str:
    """The message for a dated tag that may not be replaced."""
    return (
        f"{reference} already names another image; put ${{{{ date }}}} in the tag or choose another --date, or --force"
    )


class Publisher:
    """Tags the images of one plan."""

    def __init__(self, store: Store, plan: Plan) -> None:
        self._store, self._lock = store, plan.lock
        self.reconciler = Reconciler(store, plan.project.config)
        self._written: Once[None] = Once()  # cells that share an image may share its tags
        self._claims: list[LastGood] = []
        self._sharing: dict[tuple[str, str], set[JobId]] = defaultdict(set)  # by image and moving tag
        for job in plan.jobs.values():
            for tag in job.moving_tags:
                self._sharing[job.name, tag].add(job.id)

    def adopt_forced(self, job: Job, own_tag: str, forced: Forced) -> None:
        """Gives a forced build that has passed its key's tag, and has later builds start from its layers."""
        if self._store.scope != kinds.BISECT_SCOPE:  # its later trials have to be built as the nights build
            self._store.records.write(kinds.FORCED, kinds.job_id(job.id), forced)
        self._store.images.tag(job.name, forced.digest, self._store.own_tags(own_tag)[0])

    def publish(self, job: Job, result: Result, digest: str, *, replace: bool) -> None:
        """Signs the image, writes the dated tags, notes the image as the last good one, then moves the moving tags.

        The result gets each tag as soon as it is written. `replace` lets a dated tag leave another image.
        """
        self.reconciler.sign(job.name, digest)
        for reference in self._references(job, job.tags):
            self._written((reference, digest), functools.partial(self._write_dated, job, reference, digest, replace))
            result.tags = [*result.tags, reference]

        moving = self._references(job, job.moving_tags)
        result.withheld_tags = moving
        claim, history = self._claim(job, result)
        best = last_good(history).get(job.id)
        if pause := history.pauses.get(job.cell.name):
            result.paused = pause.night
        elif best and best is not claim and moving:
            logger.warning(f"the moving tags of {job.name} stay with the newer night {best.date}")
        if best is not claim:
            return
        # The note comes before a tag moves, so that even a kill in between leaves older nights no way in.
        if moving:
            self._store.records.save_last_good(claim)
        else:
            with only_warning("note the last good image"):
                self._store.records.save_last_good(claim)
        tags = wanted(history)[MAIN]
        for reference in moving:
            tag = Tag(job.name, tag_of(reference))
            if tags[tag].digest == digest:  # else a cell that shares it has passed in a newer night
                self._written((reference, digest), functools.partial(self._move, tag, digest))
                result.tags, result.moving_tags = [*result.tags, reference], [*result.moving_tags, reference]
                result.withheld_tags = [other for other in result.withheld_tags if other != reference]

    def _references(self, job: Job, tags: Collection[str]) -> list[str]:
        return [self._store.public_reference(job.name, tag) for tag in tags]

    def _write_dated(self, job: Job, reference: str, digest: str, replace: bool) -> None:
        present = self._store.images.digest(job.name, tag_of(reference))
        if present != digest:
            # Another machine can have taken the tag in the hours since the night began.
            if present and self._store.guards_dated_tags and not replace:
                raise NightlyError(tag_is_taken(reference))
            self.reconciler.point(Tag(job.name, tag_of(reference)), digest)

    def _move(self, tag: Tag, digest: str) -> None:
        if self._store.images.digest(*tag) != digest:
            self.reconciler.point(tag, digest)

    def _claim(self, job: Job, result: Result) -> tuple[LastGood, History]:
        """The result as a last good one, and as much of the history as decides its moving tags, read afresh."""
        records = self._store.records
        rivals = sorted({job.id}.union(*(self._sharing[job.name, tag] for tag in job.moving_tags)))
        notes = dict(zip(rivals, stop.in_parallel(records.last_good_now, rivals), strict=True))
        pause = records.pause_now(job.cell.name)
        claim = LastGood.of(self._lock, result, now())
        if previous := notes[job.id]:
            claim.spans = claim.spans or previous.spans  # a reused image had no build to time
            if previous.has_wrong_clock:
                logger.warning(
                    f"night {previous.date} ran on a machine whose clock was ahead, so it does not count as newer"
                )
        self._claims.append(claim)
        known = [claim, *filter(None, notes.values())]
        return claim, History(known, {pause.cell: pause} if pause else {}, records.stands)

    def mirror(self, result: Result) -> None:
        """Copies a result's tags, and the image that they name, to the mirrors."""
        self.reconciler.mirror([Tag(result.image, tag_of(reference)) for reference in result.tags])

    def reconcile(self, cells: Collection[str]) -> None:
        """Mends whatever other machines and outages made of these cells' tags. Call it once the record is stored."""
        self.reconciler.reconcile(cells, self._claims)
