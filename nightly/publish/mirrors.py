"""Keeps other registries supplied with the images that passed. The main registry decides what each tag names."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

from nightly.config.validate import OWN_TAG_PREFIX
from nightly.plan.model import BUILD_LABEL
from nightly.publish.signing import SIGNATURE_TAG, index_tag, signatures_of
from nightly.records.kinds import split_scope
from nightly.records.records import Records
from nightly.records.store import Store, registry_address
from nightly.registry.images import RegistryImages
from nightly.registry.repository import OCI_INDEX, Descriptor, Manifest, Repository
from nightly.support import retry, stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.log import logger
from nightly.support.once import Once

_BLOBS_AT_ONCE = 4


def copy_image(source: Repository, target: Repository, digest: str) -> None:
    """Copies an image or an index, and then its signatures, leaving out whatever the target has. It writes no tag."""
    _copy_manifest(source, target, digest)
    signatures = signatures_of(source, digest)
    for tag, manifest in signatures.tagged.items():
        _copy_blobs(source, target, manifest)
        _add_to_tag(target, tag, manifest, "layers")
    referrers = [referrer for referrer in signatures.referrers if source.manifest(referrer["digest"])]
    for referrer in referrers:
        _copy_manifest(source, target, referrer["digest"])
    if referrers and target.referrers(digest) is None:  # a registry without the referrers API lists them under a tag
        _add_to_tag(target, index_tag(digest), Manifest.of(OCI_INDEX, manifests=referrers), "manifests")


def _copy_manifest(source: Repository, target: Repository, digest: str) -> None:
    """A manifest is written after all that it names, so one that the target has is complete."""
    if not target.digest(digest):
        manifest = source.existing(digest)
        for child in manifest.children:
            _copy_manifest(source, target, child["digest"])
        _copy_blobs(source, target, manifest)
        target.put_manifest(digest, manifest)


def _copy_blobs(source: Repository, target: Repository, manifest: Manifest) -> None:
    named: list[Descriptor] = [manifest.fields.get("config") or {}, *(manifest.fields.get("layers") or [])]
    blobs = {blob["digest"]: blob for blob in named if blob and not blob.get("urls")}  # those live outside registries
    stop.in_parallel(lambda blob: target.copy_blob(source, blob), blobs.values(), _BLOBS_AT_ONCE)


def _add_to_tag(target: Repository, tag: str, manifest: Manifest, field: str) -> None:
    """Writes a list of signatures, and keeps those that only the target has."""
    ours = manifest.fields.get(field) or []
    if present := target.manifest(tag):
        theirs = present.fields.get(field) or []
        if all(entry in theirs for entry in ours):
            return
        if only_theirs := [entry for entry in theirs if entry not in ours]:
            manifest = Manifest.of(manifest.media_type, **manifest.fields | {field: [*only_theirs, *ours]})
    target.put_manifest(tag, manifest)


class Mirrors:
    """A project's mirrors during one run. Their failures are warnings. A scope, or --no-push, mirrors nothing."""

    def __init__(self, addresses: Sequence[str], store: Store) -> None:
        self._mirrors = []
        if store.registry and not store.scope:
            self._mirrors = [_Mirror(store.registry, store.records, address) for address in addresses]

    def follow(self, image: str, tags: Sequence[str]) -> None:
        """Makes these tags name, on each mirror, what they now name in the main registry."""
        stop.in_parallel(lambda mirror: mirror.follow(image, tags), self._mirrors)

    def catch_up(self, image: str, recheck: Sequence[str]) -> None:
        """Gives each mirror the public tags that it lacks, and corrects those in `recheck`, which may have moved."""
        stop.in_parallel(lambda mirror: mirror.catch_up(image, set(recheck)), self._mirrors)


class _Mirror:
    def __init__(self, main: RegistryImages, records: Records, address: str) -> None:
        self._main, self._records = main, records
        self._images = RegistryImages(registry_address(address))
        self._copied: Once[None] = Once()
        self._followed: set[tuple[str, str]] = set()
        self._is_down = False

    def follow(self, image: str, tags: Iterable[str]) -> None:
        for tag in tags:
            if not self._is_down:
                with self._only_warning(image):
                    self._follow(image, tag)

    def catch_up(self, image: str, recheck: set[str]) -> None:
        self._is_down = False  # hours may have passed
        with self._only_warning(image):
            scopes = {split_scope(name)[0] for name in self._records.documents.names()} - {""}
            private = (OWN_TAG_PREFIX, *(f"{scope}-" for scope in scopes))
            lacking = set(self._main.tags(image)) - set(self._images.tags(image)) - recheck
            public = [tag for tag in lacking if not tag.startswith(private) and not SIGNATURE_TAG.match(tag)]
            missed = [tag for tag in public if self._was_built_by_nightly(image, tag)]
            stale = [tag for tag in recheck if (image, tag) not in self._followed]
            self.follow(image, [*sorted(stale), *sorted(missed, reverse=True)])  # the newest nights first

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
            with retry.budget(0):  # nothing is lost by giving up
                yield
        except TransientError as error:
            self._is_down = True
            logger.warning(f"the mirror {self._images.registry} is behind, and catches up in a later night: {error}")
        except NightlyError as error:
            logger.warning(f"could not copy {image} to the mirror {self._images.registry}: {error}")
