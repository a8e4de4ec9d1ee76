"""Keeps other registries supplied with the images that passed. The main registry decides what each tag names."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

from nightly.config.validate import OWN_TAG_PREFIX
from nightly.plan.model import BUILD_LABEL
from nightly.publish.copying import copy_image
from nightly.publish.signatures import SIGNATURE_TAG
from nightly.store.images import RegistryImages
from nightly.store.records import split_scope
from nightly.store.store import Store, registry_address
from nightly.support import retry, stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.failures import Warn
from nightly.support.once import Memo


class Mirrors:
    """A project's mirrors during one run. Their failures are warnings. A scope, or --no-push, mirrors nothing."""

    def __init__(self, addresses: Sequence[str], store: Store, warn: Warn) -> None:
        self._store = store
        main = None if store.scope else store.registry
        self._mirrors = [_Mirror(main, RegistryImages(registry_address(a)), warn) for a in addresses] if main else []

    def follow(self, image: str, tags: Sequence[str]) -> None:
        """Makes these tags name, on each mirror, what they now name in the main registry."""
        stop.in_parallel(lambda mirror: mirror.follow(image, tags), self._mirrors)

    def catch_up(self, image: str, recheck: Iterable[str]) -> None:
        """Gives each mirror the public tags that it lacks, and corrects those in `recheck`, which may have moved."""
        if self._mirrors:
            tags = set(recheck)
            stop.in_parallel(lambda mirror: mirror.catch_up(image, tags, self._store), self._mirrors)


class _Mirror:
    def __init__(self, main: RegistryImages, images: RegistryImages, warn: Warn) -> None:
        self._main, self._images, self._warn = main, images, warn
        self._copied: Memo[None] = Memo()
        self._followed: set[tuple[str, str]] = set()
        self._is_down = False

    def follow(self, image: str, tags: Iterable[str]) -> None:
        for tag in tags:
            if not self._is_down:
                with self._only_warning(image):
                    self._follow(image, tag)

    def catch_up(self, image: str, recheck: set[str], store: Store) -> None:
        self._is_down = False  # hours may have passed
        with self._only_warning(image):
            present = set(self._images.tags(image))
            scopes = {split_scope(name)[0] for name in store.records.documents.names()} - {""}
            private = (OWN_TAG_PREFIX, *(f"{scope}-" for scope in scopes))
            public = {
                tag for tag in self._main.tags(image) if not (tag.startswith(private) or SIGNATURE_TAG.match(tag))
            }
            missed = [tag for tag in public - present - recheck if self._was_built_by_nightly(image, tag)]
            stale = [tag for tag in recheck if (image, tag) not in self._followed]
            self.follow(image, [*sorted(stale), *sorted(missed, reverse=True)])

    def _was_built_by_nightly(self, image: str, tag: str) -> bool:
        digest = self._main.digest(image, tag)
        return bool(digest and BUILD_LABEL in self._main.labels(image, digest))

    def _follow(self, image: str, tag: str) -> None:
        """Looks again after each write: another night may have moved the tag, here too, while the image travelled."""
        source, target = self._main.repository(image), self._images.repository(image)
        done = None
        while (digest := source.digest(tag)) and digest != done:
            self._copied((image, digest), functools.partial(copy_image, source, target, digest))
            if target.digest(tag) != digest:
                target.put_manifest(tag, source.existing(digest))
            done = digest
        self._followed.add((image, tag))

    @contextlib.contextmanager
    def _only_warning(self, image: str) -> Iterator[None]:
        try:
            with retry.patience(0):  # nothing is lost by giving up
                yield
        except TransientError as error:
            self._is_down = True
            self._warn(f"the mirror {self._images.registry} is behind, and catches up in a later night: {error}")
        except NightlyError as error:
            self._warn(f"could not copy {image} to the mirror {self._images.registry}: {error}")
