"""Writes public tags, in every registry: a job's as soon as it has passed, and then all that are not as wanted.

Nothing else writes one. A registry has no locks, so a slow write can land after a newer one. But each command stores
its document first, and reads again after its own last write. So whichever ends last sees what both did, and mends it.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from nightly.config.model import Config
from nightly.plan.model import Job, Plan
from nightly.publish.signing import Signer
from nightly.publish.wanted import MAIN, History, Rule, Tag, Want, last_good, wanted
from nightly.records import kinds
from nightly.records.kinds import Forced, Retag
from nightly.records.record import JobId, LastGood, Result
from nightly.records.records import Records, passes
from nightly.records.store import Store
from nightly.registry.images import Images
from nightly.support import retry, stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError, TransientError, logger, only_warning
from nightly.support.reference import tag_of
from nightly.support.stop import Once

_ROUNDS = 5  # a correction is a write too, and has to be read again
_RECENT = 3  # nights


def read_history(records: Records, known: Sequence[LastGood], since: str = "") -> History:
    """The known passes with those of the nights since a date. Without a date it is all, with the promotions."""
    nights = stop.in_parallel(records.runs, [date for date in records.dates() if date >= since])
    found = passes(run for runs in nights for run in runs)
    promotions = [] if since else list(records.read_all(kinds.RETAG).values())
    return History([*known, *found], records.pauses(), records.stands, promotions)


def promoted_tags(records: Records, retags: Iterable[Retag]) -> dict[str, dict[Tag, Want]]:
    """The tags that these promotions give, by registry."""
    return wanted(History([], {}, records.stands, list(retags)))


class Reconciler:
    """Makes the registries agree with the records. A scope, or --no-push, signs and mirrors nothing."""

    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        is_real = store.in_registry and not store.scope
        self._signer = Signer(config.sign.key) if config.sign and is_real else None
        self._mirrors = [store.elsewhere(address) for address in config.mirrors] if is_real else []
        self._down: list[Images] = []
        self._copied: Once[None] = Once()
        self._pruned: set[str] = set()  # digests that a tag should have gone to, and that are gone
        self.removed: set[Tag] = set()  # from the main registry
        self.shortfalls: list[str] = []  # what is not as it should be; each was a warning too

    def prepare(self) -> None:
        """Raises if images could not be signed."""
        if self._signer:
            self._signer.check()

    def sign(self, image: str, digest: str) -> None:
        """Makes sure that an image is signed, if images are."""
        if self._signer:
            self._signer.sign(self._store.images, image, digest)

    def copy(self, target: Images, image: str, digest: str) -> None:
        """Makes sure that another registry has an image, with its signatures."""
        work = functools.partial(target.copy_from, self._store.images, image, digest)
        self._copied((target.name(image), digest), work)

    def point(self, tag: Tag, digest: str, registry: str = MAIN) -> None:
        """Writes one tag. Its image is signed first."""
        main = self._store.images
        target = self._store.elsewhere(registry) if registry else main
        if not registry or main.digest(tag.image, digest):  # a promoted image may outlive the original
            self.sign(tag.image, digest)
            if registry:
                self.copy(target, tag.image, digest)
        target.tag(tag.image, digest, tag.name)

    def reconcile(
        self, cells: Collection[str], claims: Sequence[LastGood] = (), *, registries: Collection[str] | None = ()
    ) -> None:
        """Corrects these cells' last good images and tags, and then the mirrors. Its first listing must be fresh.

        `claims` are passes that may not be stored. Promoted tags are corrected in the main registry and in
        `registries`, where None stands for all. A night names none, since its machine need have no login there.
        """
        records = self._store.records
        for _ in range(_ROUNDS):
            notes = {good.result.job_id: good for good in records.all_last_good()}
            known = [*notes.values(), *claims]
            needs_all = registries != () or self._mirrors or self._pruned
            history = read_history(records, known, "" if needs_all else _oldest_that_counts(records, known, cells))
            history.pruned = frozenset(self._pruned)
            tags = wanted(history)
            corrections = []
            for registry in sorted({MAIN, *(tags if registries is None else registries)}):
                for tag, want in tags[registry].items():
                    if want.cell in cells and want.rule is not Rule.NEVER:
                        corrections.append((registry, tag, want))
            wrote = self._note(last_good(history), notes, cells)
            moved = stop.in_parallel(lambda correction: self._correct(*correction), corrections)
            if not (wrote or any(moved)):
                break
            records.refresh()
        if self._mirrors:
            self._catch_up(tags[MAIN], cells)

    def _note(self, best: Mapping[JobId, LastGood], notes: Mapping[JobId, LastGood], cells: Collection[str]) -> bool:
        """Stores the last good images that differ from their notes, and says whether there were any."""
        stale = []
        for job_id, good in best.items():
            noted = notes.get(job_id)
            if job_id.cell in cells and not (noted and noted.identity == good.identity):
                stale.append(good)
        stop.in_parallel(self._store.records.save_last_good, stale)
        return bool(stale)

    def _correct(self, registry: str, tag: Tag, want: Want) -> bool:
        """Says whether the tag had to be written, or has to be decided anew."""
        target = self._store.elsewhere(registry) if registry else self._store.images
        reference = f"{target.name(tag.image)}:{tag.name}"
        with self._falling_short(f"could not correct {reference}"):
            present = target.digest(tag.image, tag.name)
            if present == want.digest or (want.rule is Rule.IF_OURS and present not in want.others):
                return False
            if want.promotion and not (want.digest and target.digest(tag.image, want.digest)):
                # Deployments use it, so it is not removed.
                raise NightlyError("its image was withdrawn or has failed, and none is left; `nightly promote` another")
            if want.promotion and not registry:
                self._store.records.add_retag(want.promotion)  # a prune under way has taken the old record for spent
            if not want.digest:
                target.untag(tag.image, tag.name)
                self.removed.add(tag)
                return True
            try:
                self.point(tag, want.digest, registry)
            except NightlyError:
                # The tag must leave a failed or withdrawn image, even if the one before that has been pruned.
                if want.promotion or present not in want.others or not self._is_pruned(tag.image, want):
                    raise
            return True
        return False

    def _is_pruned(self, image: str, want: Want) -> bool:
        """Says whether the wanted image is gone. It notes all that are, so that one more round finds the right one."""
        for digest in sorted(filter(None, {want.digest, *want.others})):
            if not self._store.images.digest(image, digest):
                self._pruned.add(digest)
        return want.digest in self._pruned

    def mirror(self, tags: Sequence[Tag]) -> None:
        """Makes these tags name, on each mirror, what they now name in the main registry."""
        stop.in_parallel(lambda mirror: self._follow(mirror, dict.fromkeys(tags, frozenset())), self._mirrors)

    def _catch_up(self, tags: Mapping[Tag, Want], cells: Collection[str]) -> None:
        """Has each mirror follow the tags that can have moved, and then those that it lacks."""
        chosen = {tag: want for tag, want in tags.items() if want.cell in cells or want.promotion}
        # A killed run's write is in no record. It can move a dated tag of a recent night, or of one that was forced.
        records = self._store.records
        nights = {*records.dates()[-_RECENT:], *(forced.date for forced in records.read_all(kinds.FORCED).values())}
        moved = {}
        for tag, want in chosen.items():
            if want.rule is not Rule.NEVER or want.others or want.night in nights:
                moved[tag] = want.others

        def catch_up(mirror: Images) -> None:
            self._follow(mirror, moved)
            for image in sorted({tag.image for tag in chosen}):
                if mirror not in self._down:
                    with self._reaching(mirror, image):
                        names = set(self._store.images.tags(image)) - set(mirror.tags(image))
                        lacking = [Tag(image, name) for name in sorted(names, reverse=True)]  # the newest nights first
                        self._follow(mirror, {tag: () for tag in lacking if tag in tags})

        self._down.clear()  # hours may have passed
        stop.in_parallel(catch_up, self._mirrors)

    def _follow(self, mirror: Images, tags: Mapping[Tag, Iterable[str]]) -> None:
        """Each tag comes with the digests that it may be taken away from, if the main registry no longer has it."""
        for tag, removable in tags.items():
            if mirror not in self._down:
                with self._reaching(mirror, tag.image):
                    self._follow_one(mirror, tag, removable)

    def _follow_one(self, mirror: Images, tag: Tag, removable: Iterable[str]) -> None:
        """Looks again after each write: another night may have moved the tag, here too, while the image travelled."""
        for _ in range(_ROUNDS):
            digest = self._store.images.digest(*tag)
            if digest and self._signer:
                self.copy(mirror, tag.image, digest)  # an image that the mirror has may have a new signature
            present = mirror.digest(*tag)
            if digest and present != digest:
                self.copy(mirror, tag.image, digest)
                mirror.tag(tag.image, digest, tag.name)
            elif not digest and present and present in removable:
                mirror.untag(*tag)
            else:
                return

    @contextlib.contextmanager
    def _reaching(self, mirror: Images, image: str) -> Iterator[None]:
        action = f"the mirror {mirror.name(image)} is behind, and catches up in a later night"
        with self._falling_short(action), retry.quick_tries():  # nothing is lost by giving up
            try:
                yield
            except TransientError:
                self._down.append(mirror)
                raise

    @contextlib.contextmanager
    def _falling_short(self, what: str) -> Iterator[None]:
        try:
            yield
        except NightlyError as error:
            if f"{what}: {error}" not in self.shortfalls:
                self.shortfalls.append(f"{what}: {error}")
                logger.warning(self.shortfalls[-1])


def _oldest_that_counts(records: Records, known: Sequence[LastGood], cells: Collection[str]) -> str:
    """Only a later night can outrank a known pass, but any night can take the place of one that no longer stands."""
    own = [good for good in known if good.result.cell in cells]
    return min((good.date if records.stands(good.result) else "" for good in own), default="")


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
            write = functools.partial(self._write_dated, job, reference, digest, replace=replace)
            self._written((reference, digest), write)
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

    def _write_dated(self, job: Job, reference: str, digest: str, *, replace: bool) -> None:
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
