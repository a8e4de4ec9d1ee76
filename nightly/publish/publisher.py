"""Gives an image its tags as soon as it has passed. Each tag is in a stored record before it is written."""

import contextlib
import functools
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import replace

from nightly.plan.model import Job, Plan
from nightly.publish.reconcile import Reconciler
from nightly.records import kinds
from nightly.records.history import MAIN, History, Tag
from nightly.records.kinds import Retag
from nightly.records.record import Generation, LastGood, Result
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import TagTaken, logger, only_warning
from nightly.support.reference import tag_of
from nightly.support.stop import Once


class Publisher:
    """Tags the images of one run. `forced` is the generation that its --force has begun."""

    def __init__(
        self, store: Store, plan: Plan, history: History, forced: Generation | None, record: Callable[[Result], None]
    ) -> None:
        """`record` stores a result as it stands, or raises."""
        self._store, self._plan, self._history, self._forced, self._record = store, plan, history, forced, record
        self.reconciler = Reconciler(store, plan.project.config)
        self._at_start: Once[str | None] = Once()
        self._written: Once[None] = Once()  # cells that share an image may share its tags
        self._claims: list[LastGood] = []
        self._mirroring: list[Future[None]] = []
        self._has_noted = False

    def given_tags(self, job: Job) -> dict[str, str]:
        """What the job's dated tags named already when this run first asked."""
        given = {}
        for tag in job.tags if self._store.guards_dated_tags else ():
            if digest := self._at_start((job.name, tag), functools.partial(self._store.images.digest, job.name, tag)):
                given[tag] = digest
        return given

    def admit(self, job: Job, result: Result) -> None:
        """Raises TagTaken if one of the job's dated tags names an image of other commits or another recipe."""
        for tag, present in self.given_tags(job).items():
            self._may_write(job, Tag(job.name, tag), present, result)

    def _may_write(self, job: Job, tag: Tag, present: str | None, result: Result) -> bool:
        """Only --force replaces a dated tag. One that may stay with an equal build is left, and any other is taken."""
        if present in (None, result.digest) or result.generation == self._forced or not self._store.guards_dated_tags:
            return True
        date = self._plan.lock.date
        if self._store.images.labels(tag.image, present or "").get("nightly.key") == result.key:
            if any(one.is_forced and one.night == date for one in result.generations.values()):
                return True
            # It has no date and is from before a --force, or cells on two generations share it.
            if date not in tag.name or self._plan.sharing_tags(job.id, lambda one: one.tags)[1:]:
                return False
        if date in tag.name:
            mend = "a night is named after its hour, so give a later one with --date YYYY-MM-DDTHH:00Z"
        else:
            mend = "put ${{ date }} in the tag"
        raise TagTaken(f"{self._reference(tag)} already names another image; {mend}, or use --force")

    def publish(self, job: Job, result: Result) -> None:
        """Writes the dated tags, notes the image as its job's newest, and then moves the moving tags."""
        history = self._with_rollbacks(result)
        result.paused = history.paused_at(job.cell.name)
        if self._store.scope != kinds.BISECT_SCOPE and history.is_withdrawn(result):
            result.end_withdrawn()
            return
        self.reconciler.tagger.deliver(job.name, result.digest or "")
        self._write_dated(job, result)
        self._move(job, result, history)
        tags = [Tag(job.name, tag_of(reference)) for reference in result.tags]
        self._mirroring.append(stop.spawn(lambda: self.reconciler.mirrors.follow(tags)))

    def _with_rollbacks(self, result: Result) -> History:
        """The history with what rollbacks have done to this image. Hours may have passed since the run began."""
        records = self._store.records
        pause = records.read(kinds.PAUSE, kinds.cell_id(result.cell))
        digests = [one.digest for one in result.lineage().values()]
        marks = [digest for digest in digests if records.documents.get(kinds.withdrawal(digest))]
        history = replace(self._history, notes={}, passes=(), pauses={result.cell: pause} if pause else {})
        return history.withdrawing([*marks, *(pause.withdrawn if pause else ())])

    def _write_dated(self, job: Job, result: Result) -> None:
        images, present = self._store.images, {}
        for tag in (Tag(job.name, self._store.public_tag(name)) for name in job.tags):
            present[tag] = images.digest(*tag)  # another machine can have taken it meanwhile
            if not self._may_write(job, tag, present[tag], result):
                logger.warning(
                    f"{self._reference(tag)} stays with an earlier build of these commits; --force replaces it"
                )
                del present[tag]
        intent = result.model_copy(update={"tags": list(map(self._reference, present))})
        before = set(present.values()) - {result.digest}
        if before:
            self._record(intent)
        if any(before) and self._store.mirrors(self._plan.project.config):
            # The night may be long past, and only this tells a mirror that is down to look at it again.
            self._store.records.add_retag(Retag(lock=self._plan.lock, images=[intent], dated_tags=intent.tags))
        for tag, digest in present.items():
            self._point(tag, digest, result)

    def _reference(self, tag: Tag) -> str:
        return f"{self._store.images.name(tag.image)}:{tag.name}"

    def _notes_of_rivals(self, job: Job) -> list[LastGood]:
        """The notes of the job, and of those that share a moving tag with it, read afresh."""
        rivals = self._plan.sharing_tags(job.id, lambda one: one.moving_tags)
        names = sorted(kinds.GOOD.name(kinds.job_id(job_id)) for job_id in rivals)
        return list(self._store.records.read_all(kinds.GOOD, names).values())

    def _point(self, tag: Tag, present: str | None, result: Result) -> None:
        if present != result.digest:
            self._written((tag, result.digest), lambda: self.reconciler.tagger.point(tag, result.digest or ""))
        result.tags = [*result.tags, self._reference(tag)]

    def _move(self, job: Job, result: Result, history: History) -> None:
        moving = result.withheld_tags = [self._store.public_reference(job.name, tag) for tag in job.moving_tags]
        notes = self._notes_of_rivals(job)
        claim = self._claim(result, notes)
        history = replace(history, passes=[claim, *notes])
        newest = history.newest(job.id)
        if newest is not claim:
            if newest and moving and not result.paused:
                logger.warning(f"the moving tags of {job.name} stay with the newer night {newest.date}")
            return
        # The note comes before a tag moves, so that even a kill in between leaves older nights no way in.
        self._has_noted = True
        with contextlib.nullcontext() if moving else only_warning("note the last good image"):
            self._store.records.save_last_good(claim)
        wanted = history.tags()[MAIN]
        for reference in moving if history.current(job.id) is claim else ():
            tag = Tag(job.name, tag_of(reference))
            if wanted[tag].digest == claim.digest:  # else a cell that shares it has passed in a newer night
                self._point(tag, self._store.images.digest(*tag), result)
                result.moving_tags = [*result.moving_tags, reference]
                result.withheld_tags = [other for other in result.withheld_tags if other != reference]

    def _claim(self, result: Result, notes: list[LastGood]) -> LastGood:
        claim = LastGood.of(self._plan.lock, result, now())
        if previous := next((note for note in notes if note.result.job_id == result.job_id), None):
            claim.spans = claim.spans or previous.spans  # a reused image had no build to time
            if previous.has_wrong_clock:
                logger.warning(
                    f"night {previous.date} ran on a machine whose clock was ahead, so it does not count as newer"
                )
        self._claims.append(claim)
        return claim

    def reconcile(self, cells: Collection[str]) -> None:
        """Mends whatever other machines and outages made of these cells' tags. Call it once the record is stored."""
        stop.all_done(self._mirroring)
        date = self._plan.lock.date
        # A slow note of this run may have replaced that of any later night.
        dates = [other for other in self._store.records.dates() if other == date or (other > date and self._has_noted)]
        self.reconciler.reconcile(cells, jobs=self._plan.around(cells), dates=dates, claims=self._claims)
