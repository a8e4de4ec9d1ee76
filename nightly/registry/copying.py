"""Finds the signatures that an image has, and copies an image with them to another repository."""

import re
from typing import NamedTuple

from nightly.registry.repository import OCI_INDEX, Descriptor, Manifest, Repository
from nightly.support import stop

SIGNATURE_TAG = re.compile(r"sha256-[0-9a-f]{64}(\.(sig|att|sbom))?")
_BLOBS_AT_ONCE = 4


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


def signature_digests(repository: Repository, digest: str) -> list[str]:
    """Lists the manifests to delete along with an image, in the order in which a registry lets them go."""
    found = signatures_of(repository, digest)
    tagged = [manifest.digest for manifest in (found.referrer_index, *found.tagged.values()) if manifest]
    return [*tagged, *(referrer["digest"] for referrer in found.referrers)]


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
