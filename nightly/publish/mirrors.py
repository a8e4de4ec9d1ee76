"""Has each mirror's tags follow those of the main registry. A mirror that is down costs only a warning."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping

from nightly.config.model import Config
from nightly.config.validate import OWN_TAG_PREFIX
from nightly.publish.tagging import Tagger
from nightly.records.history import Tag, Want
from nightly.records.listing import NameHashes
from nightly.records.store import Store
from nightly.registry.images import SIGNATURE_TAG
from nightly.support import retry, stop
from nightly.support.errors import TransientError
from nightly.support.reference import tag_of

_ROUNDS = 5
_BARREN_NIGHTS = 20  # after so many nights that name none of them, the other tags are taken to be somebody else's


class Mirrors:
    """The mirrors of one store."""

    def __init__(self, store: Store, config: Config, tagger: Tagger) -> None:
        self._store, self._tagger = store, tagger
        self._addresses = store.mirrors(config)
        self._down: set[str] = set()

    def follow(self, tags: Iterable[Tag]) -> None:
        """Makes these tags name, on each mirror, what they now name in the main registry."""
        chosen = dict.fromkeys(tags, ())
        stop.in_parallel(lambda address: self._follow(address, chosen), self._addresses)

    def catch_up(self, tags: Mapping[Tag, Want], cells: Collection[str]) -> None:
        """Has each mirror follow the tags that can have moved lately, and then gives it those that it lacks."""
        moved = {tag: want.others for tag, want in tags.items() if want.cell in cells or want.promotion}

        def catch_up(address: str) -> None:
            self._follow(address, moved)
            with self._reaching(address, "*"):
                if address not in self._down:
                    self._fill(address, {tag.image for tag in moved})

        self._down.clear()  # hours may have passed
        stop.in_parallel(catch_up, self._addresses)

    def _fill(self, address: str, images: Iterable[str]) -> None:
        """Only the records tell the nights' tags from others', so it reads back while that brings any."""
        lacking = self._lacking(address, images)
        nights, barren = self._store.records.runs_back(), 0
        while lacking and barren < _BARREN_NIGHTS and (night := next(nights, None)):
            results = (result for run in night.runs.values() for result in run.results)
            ours = lacking.intersection(Tag(result.image, tag_of(tag)) for result in results for tag in result.tags)
            self._follow(address, dict.fromkeys(sorted(ours), ()))
            lacking -= ours
            barren = 0 if ours else barren + 1

    def _lacking(self, address: str, images: Iterable[str]) -> set[Tag]:
        """The public tags of the main registry that a mirror does not have."""
        main, mirror = self._store.images, self._store.elsewhere(address)
        lacking: set[Tag] = set()
        for image in images:
            mirrored = NameHashes(mirror.tags(image))
            names = (name for name in main.tags(image) if name not in mirrored)
            public = (name for name in names if not (name.startswith(OWN_TAG_PREFIX) or SIGNATURE_TAG.fullmatch(name)))
            lacking.update(Tag(image, name) for name in public)
        return lacking

    def _follow(self, address: str, tags: Mapping[Tag, Collection[str]]) -> None:
        """Each tag comes with the digests that it may be taken away from, if the main registry no longer has it."""
        for tag, removable in tags.items():
            if address not in self._down:
                with self._reaching(address, tag.image):
                    self._follow_one(address, tag, removable)

    def _follow_one(self, address: str, tag: Tag, removable: Collection[str]) -> None:
        """Looks again after each write: another night may have moved the tag, here too, while the image travelled."""
        mirror = self._store.elsewhere(address)
        for _ in range(_ROUNDS):
            digest = self._store.images.digest(*tag)
            if digest and self._tagger.signer:
                self._tagger.deliver(tag.image, digest, address)  # an image that it has may have a new signature
            present = mirror.digest(*tag)
            if digest and present != digest:
                self._tagger.point(tag, digest, address)
            elif not digest and present in removable:
                mirror.untag(*tag)
            else:
                return

    @contextlib.contextmanager
    def _reaching(self, address: str, image: str) -> Iterator[None]:
        action = f"the mirror {address}/{image} is behind, and catches up in a later night"
        with self._tagger.falling_short(action), retry.quick_tries():  # nothing is lost by giving up
            try:
                yield
            except TransientError:
                self._down.add(address)
                raise
