"""Finds the signatures and attestations that cosign has stored beside an image.

cosign 2 puts them under the tags `sha256-DIGEST.sig`, `.att` and `.sbom`. cosign 3 writes referrers: manifests that
name the image as their `subject`. Where a registry cannot list referrers, an index under `sha256-DIGEST` does.
"""

import re
from typing import NamedTuple

from nightly.store.registry import Descriptor, Manifest, Repository
from nightly.support import stop

SIGNATURE_TAG = re.compile(r"sha256-[0-9a-f]{64}(\.(sig|att|sbom))?")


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
    referrers = [*(stop.result(listed) or []), *(index.children if index else [])]
    return Signatures(
        {tag: manifest for tag, manifest in zip(tags[1:], manifests, strict=True) if manifest},
        list({referrer["digest"]: referrer for referrer in referrers}.values()),
        index,
    )


def signature_digests(repository: Repository, digest: str) -> list[str]:
    """Lists the manifests to delete along with an image, in the order in which a registry lets them go."""
    found = signatures_of(repository, digest)
    tagged = [manifest.digest for manifest in (found.referrer_index, *found.tagged.values()) if manifest]
    return [*tagged, *(referrer["digest"] for referrer in found.referrers)]
