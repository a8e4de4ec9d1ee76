"""The one place that writes a public tag, in any registry."""

import contextlib
import functools
from collections.abc import Iterator

from nightly.config.model import Config
from nightly.publish.signing import Signer
from nightly.records.history import MAIN, Tag
from nightly.records.store import Store
from nightly.registry.images import Images
from nightly.support.errors import NightlyError, logger
from nightly.support.stop import Once


class Tagger:
    """Signs, copies and tags. A scope, or --no-push, signs nothing."""

    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self.signer = Signer(config.sign.key) if config.sign and store.guards_dated_tags else None
        self._copied: Once[None] = Once()
        self.shortfalls: list[str] = []  # what is not as it should be; each was a warning too

    def prepare(self) -> None:
        """Raises if images could not be signed."""
        if self.signer:
            self.signer.check()

    def images(self, registry: str) -> Images:
        """The project's images in the main registry, or in another."""
        return self._store.elsewhere(registry) if registry else self._store.images

    def deliver(self, image: str, digest: str, registry: str = MAIN) -> None:
        """Makes sure that a registry has an image, signed if images are."""
        main = self._store.images
        if self.signer:
            self.signer.sign(main, image, digest)
        if registry:
            work = functools.partial(self.images(registry).copy_from, main, image, digest)
            self._copied((registry, image, digest), work)

    def point(self, tag: Tag, digest: str, registry: str = MAIN) -> None:
        """Writes one tag."""
        if not registry or self._store.images.digest(tag.image, digest):  # a promoted image may outlive the original
            self.deliver(tag.image, digest, registry)
        self.images(registry).tag(tag.image, digest, tag.name)

    @contextlib.contextmanager
    def falling_short(self, what: str) -> Iterator[None]:
        """Turns an error in the block into a shortfall."""
        try:
            yield
        except NightlyError as error:
            if f"{what}: {error}" not in self.shortfalls:
                self.shortfalls.append(f"{what}: {error}")
                logger.warning(self.shortfalls[-1])
