"""Where images are published, a registry or the local engine, and how one is copied with its signatures."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from nightly.registry.repository import DOCKER_LIST, DOCKER_MANIFEST, OCI_INDEX, Descriptor, Manifest, Repository
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.reference import platform_fields

SIGNATURE_TAG = re.compile(r"sha256-[0-9a-f]{64}(\.(sig|att|sbom))?")
_BLOBS_AT_ONCE = 4


class Images(Protocol):
    """A place that keeps a project's images, each under its name in the configuration.

    The methods that have a body are right for a place that knows nothing of manifests, such as the engine.
    """

    def name(self, image: str) -> str:
        """The image's repository."""

    def digest(self, image: str, tag: str) -> str | None:
        """What a tag names now. Given a digest for a tag, says whether it still exists."""

    def reference(self, image: str, digest: str) -> str:
        """What `docker run` takes for exactly this image."""

    def tag(self, image: str, digest: str, tag: str) -> None:
        """Points a tag at a digest."""

    def tags(self, image: str) -> Iterable[str]:
        """All tags of the image's repository."""

    def labels(self, image: str, digest: str) -> dict[str, str]:
        """The image's labels."""

    def size(self, image: str, digest: str) -> int:
        """The bytes of the image's layers."""

    def layers(self, image: str, digest: str) -> dict[str, int]:
        """The bytes to pull for each of the image's layers, by the layer's digest."""
        return {}

    def backup(self, image: str, digest: str) -> str:
        """A text from which `restore` can bring back an image that has just been deleted. Empty if none can."""
        return ""

    def restore(self, image: str, backup: str) -> None:
        """Brings a deleted image back under its digest. The children of an index must be there already."""
        raise NightlyError("the engine cannot bring a deleted image back")

    def children(self, image: str, digest: str) -> list[str]:
        """The digests that an index names, or none for a plain image."""
        return []

    def check_push_access(self, image: str) -> None:
        """Raises if the repository would refuse a push."""
        return

    def copy_from(self, source: "Images", image: str, digest: str) -> None:
        """Takes an image from another registry, with its signatures and without a tag."""
        raise NightlyError("the engine takes no copies")

    def untag(self, image: str, tag: str) -> None:
        """Drops one tag, and keeps the image under its others."""

    def delete(self, image: str, digest: str) -> None:
        """Deletes an image, and with it every tag that names it."""


class RegistryImages:
    """The images under one namespace of a registry."""

    def __init__(self, registry: str, repositories: Mapping[str, str] | None = None) -> None:
        """An image that `repositories` does not name is in the repository of its own name."""
        self.registry, self.paths = registry, repositories or {}
        self._repositories: dict[str, Repository] = {}

    def repository(self, image: str) -> Repository:
        """The client of one repository in the namespace."""
        # Threads that get here together must end up with the same one.
        return self._repositories.get(image) or self._repositories.setdefault(image, Repository(self.name(image)))

    def name(self, image: str) -> str:
        return f"{self.registry}/{self.paths.get(image, image)}"

    def digest(self, image: str, tag: str) -> str | None:
        return self.repository(image).digest(tag)

    def reference(self, image: str, digest: str) -> str:
        return f"{self.name(image)}@{digest}"

    def tag(self, image: str, digest: str, tag: str) -> None:
        self.repository(image).put_manifest(tag, self.repository(image).existing(digest))

    def tags(self, image: str) -> Iterable[str]:
        return self.repository(image).each_tag()

    def _first_platform(self, image: str, digest: str) -> Manifest:
        manifest = self.repository(image).existing(digest)
        return self._first_platform(image, manifest.images[0]["digest"]) if manifest.images else manifest

    def settings(self, image: str, digest: str) -> dict[str, Any]:
        """An image's labels, working directory and the like, under the names that `docker inspect` shows."""
        manifest = self._first_platform(image, digest)
        try:
            return dict(json.loads(self.repository(image).blob(manifest.fields["config"]["digest"]))["config"])
        except (ValueError, KeyError, TypeError):
            return {}

    def labels(self, image: str, digest: str) -> dict[str, str]:
        return dict(self.settings(image, digest).get("Labels") or {})

    def size(self, image: str, digest: str) -> int:
        return sum(layer["size"] for layer in self._first_platform(image, digest).layers)

    def layers(self, image: str, digest: str) -> dict[str, int]:
        return {layer["digest"]: layer["size"] for layer in self._first_platform(image, digest).layers}

    def backup(self, image: str, digest: str) -> str:
        # The manifest is enough: a registry keeps the layers until its next garbage collection.
        manifest = self.repository(image).manifest(digest)
        return f"{manifest.media_type}\n{manifest.body.decode()}" if manifest else ""

    def restore(self, image: str, backup: str) -> None:
        media_type, _, body = backup.partition("\n")
        manifest = Manifest(media_type, body.encode())
        self.repository(image).put_manifest(manifest.digest, manifest)

    def children(self, image: str, digest: str) -> list[str]:
        manifest = self.repository(image).manifest(digest)
        return [child["digest"] for child in manifest.children] if manifest else []

    def platform_digest(self, image: str, digest: str, platform: str) -> str:
        """The digest of the image that an index lists for a platform such as linux/arm/v7."""
        for child in self.repository(image).existing(digest).children:
            if platform_fields(platform).items() <= child.get("platform", {}).items():
                return str(child["digest"])
        raise NightlyError(f"{self.reference(image, digest)} has no image for {platform}")

    def merge(self, image: str, digests: Mapping[str, str], tag: str) -> str:
        """Joins one image for each platform, with its attestations, into an index."""
        children: list[Descriptor] = []
        for platform, digest in digests.items():
            part = self.repository(image).existing(digest)
            described = platform_fields(platform)
            alone = {"mediaType": part.media_type, "digest": digest, "size": len(part.body), "platform": described}
            children += part.children or [alone]
        all_docker = all(child["mediaType"] == DOCKER_MANIFEST for child in children)
        index = Manifest.of(DOCKER_LIST if all_docker else OCI_INDEX, manifests=children)
        self.repository(image).put_manifest(tag, index)
        return index.digest

    def check_push_access(self, image: str) -> None:
        self.repository(image).check_push_access()

    def copy_from(self, source: Images, image: str, digest: str) -> None:
        assert isinstance(source, RegistryImages)
        copy_image(source.repository(image), self.repository(image), digest)

    def untag(self, image: str, tag: str) -> None:
        self.repository(image).untag(tag)

    def delete(self, image: str, digest: str) -> None:
        self.repository(image).delete(digest)


class Signatures(NamedTuple):
    """All that is attached to one digest."""

    tagged: dict[str, Manifest]  # by tag, as cosign 2 writes them
    referrers: list[Descriptor]
    referrer_index: Manifest | None  # under `index_tag`


def index_tag(digest: str) -> str:
    """Returns the tag of the index that lists a digest's referrers."""
    return digest.replace(":", "-")


def signatures_of(repository: Repository, digest: str) -> Signatures:
    """Looks up what is attached to a digest, in both of cosign's forms."""
    listed = stop.spawn(lambda: repository.referrers(digest))
    tags = [index_tag(digest) + ending for ending in ("", ".sig", ".att", ".sbom")]
    index, *manifests = stop.in_parallel(repository.manifest, tags)
    tagged = {tag: manifest for tag, manifest in zip(tags[1:], manifests, strict=True) if manifest}
    referrers = [*(stop.result(listed) or []), *(index.children if index else [])]
    distinct = {referrer["digest"]: referrer for referrer in referrers}
    return Signatures(tagged, list(distinct.values()), index)


def delete_signatures(images: Images, image: str, digest: str) -> None:
    """Deletes all that is attached to an image, in the order in which a registry lets it go."""
    if not isinstance(images, RegistryImages):
        return
    found = signatures_of(images.repository(image), digest)
    for manifest in filter(None, (found.referrer_index, *found.tagged.values())):
        images.delete(image, manifest.digest)
    for referrer in found.referrers:
        images.delete(image, referrer["digest"])


def copy_image(source: Repository, target: Repository, digest: str) -> None:
    """Copies an image or an index, and then its signatures, leaving out whatever the target has. It writes no tag."""
    _copy_manifest(source, target, digest)
    for part in (*(child["digest"] for child in source.existing(digest).children), digest):
        _copy_signatures(source, target, part)


def _copy_signatures(source: Repository, target: Repository, digest: str) -> None:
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
    named: list[Descriptor] = [manifest.fields.get("config") or {}, *manifest.layers]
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
