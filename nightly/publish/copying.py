"""Copies an image from one repository to another. The digest stays, no engine is needed, and no blob touches a disk."""

from nightly.publish.signatures import index_tag, signatures_of
from nightly.store.registry import OCI_INDEX, Descriptor, Manifest, Repository
from nightly.support import stop

_BLOBS_AT_ONCE = 4


def copy_image(source: Repository, target: Repository, digest: str) -> None:
    """Copies an image or an index, and then its signatures, leaving out whatever the target has. It writes no tag."""
    _copy_manifest(source, target, digest)
    signatures = signatures_of(source, digest)
    for tag, manifest in signatures.tagged.items():
        _copy_blobs(source, target, manifest)
        _add_to_tag(target, tag, manifest, "layers")
    if referrers := [referrer for referrer in signatures.referrers if source.manifest(referrer["digest"])]:
        for referrer in referrers:
            _copy_manifest(source, target, referrer["digest"])
        if target.referrers(digest) is None:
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
