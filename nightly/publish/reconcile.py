"""Writes public tags, in every registry. Nothing else does.

A registry has no locks, so a slow write can land after a newer one. But each command stores its document first, and
reads again after its own last write. So whichever ends last sees what both did, and corrects it.
"""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from nightly.config.model import Config
from nightly.publish.signing import Signer
from nightly.publish.wanted import MAIN, History, Rule, Tag, Want, last_good, wanted
from nightly.records import kinds
from nightly.records.record import JobId, LastGood
from nightly.records.records import Records, passes
from nightly.records.store import Store
from nightly.registry.images import Images
from nightly.support import retry, stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.log import logger
from nightly.support.once import Once

_ROUNDS = 5  # a correction is a write too, and has to be read again
_RECENT = 3  # nights


def read_history(records: Records, known: Sequence[LastGood], since: str = "") -> History:
    """The known passes with those of the nights since a date. Without a date it is all, with the promotions."""
    nights = stop.in_parallel(records.runs, [date for date in records.dates() if date >= since])
    found = passes(run for runs in nights for run in runs)
    promotions = [] if since else list(records.read_all(kinds.RETAG).values())
    return History([*known, *found], records.pauses(), records.stands, promotions)


class Reconciler:
    """Makes the registries agree with the records. A scope, or --no-push, signs and mirrors nothing."""

    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        is_real = store.in_registry and not store.scope
        self._signer = Signer(config.sign.key) if config.sign and is_real else None
        self._mirrors = [store.elsewhere(address) for address in config.mirrors] if is_real else []
        self._down: list[Images] = []
        self._copied: Once[None] = Once()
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
            since = "" if registries != () or self._mirrors else _oldest_that_counts(records, known, cells)
            history = read_history(records, known, since)
            tags = wanted(history)
            corrections = [
                functools.partial(self._correct, registry, tag, want)
                for registry in sorted({MAIN, *(tags if registries is None else registries)})
                for tag, want in tags[registry].items()
                if want.cell in cells and want.rule is not Rule.NEVER
            ]
            wrote = self._note(last_good(history), notes, cells)
            if not (any(stop.in_parallel(lambda correct: correct(), corrections)) or wrote):
                break
            records.refresh()
        self._down.clear()  # hours may have passed
        stop.in_parallel(lambda mirror: self._catch_up(mirror, tags[MAIN], cells), self._mirrors)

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
        """Says whether the tag had to be written."""
        target = self._store.elsewhere(registry) if registry else self._store.images
        reference = f"{target.name(tag.image)}:{tag.name}"
        with self._falling_short(f"could not correct {reference}"):
            present = target.digest(tag.image, tag.name)
            if present == want.digest or (want.rule is Rule.IF_OURS and present not in want.others):
                return False
            if want.is_promoted and not (want.digest and target.digest(tag.image, want.digest)):
                # Deployments use it, so it is not removed.
                raise NightlyError("its image was withdrawn or has failed, and none is left; `nightly promote` another")
            if want.digest:
                self.point(tag, want.digest, registry)
            else:
                target.untag(tag.image, tag.name)
                self.removed.add(tag)
            return True
        return False

    def mirror(self, tags: Sequence[Tag]) -> None:
        """Makes these tags name, on each mirror, what they now name in the main registry."""
        stop.in_parallel(lambda mirror: self._follow(mirror, dict.fromkeys(tags, frozenset())), self._mirrors)

    def _catch_up(self, mirror: Images, tags: Mapping[Tag, Want], cells: Collection[str]) -> None:
        """Follows the tags that can have moved, and then those that the mirror lacks, the newest nights first."""
        chosen = {tag: want for tag, want in tags.items() if want.cell in cells or want.is_promoted}
        # A killed run's write is in no record. It can move a dated tag of a recent night, or of one that was forced.
        records = self._store.records
        nights = {*records.dates()[-_RECENT:], *(forced.date for forced in records.read_all(kinds.FORCED).values())}
        moved = {}
        for tag, want in chosen.items():
            if want.rule is not Rule.NEVER or want.others or want.night in nights:
                moved[tag] = want.others
        self._follow(mirror, moved)

        for image in sorted({tag.image for tag in chosen}):
            if mirror not in self._down:
                with self._reaching(mirror, image):
                    names = set(self._store.images.tags(image)) - set(mirror.tags(image))
                    lacking = sorted((Tag(image, name) for name in names if Tag(image, name) in tags), reverse=True)
                    self._follow(mirror, dict.fromkeys(lacking, frozenset()))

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
        with self._falling_short(action), retry.budget(0):  # nothing is lost by giving up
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
