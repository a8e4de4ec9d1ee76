"""Finds the recorded image behind a tag or digest, as a pod names it."""

from nightly.contents.layers import Recorded
from nightly.records.store import Store
from nightly.support.errors import UsageError
from nightly.support.reference import DIGEST, TAG, tag_of

_BUILD_LABEL = "nightly.build"


def recorded_image(store: Store, images: list[str], reference: str) -> Recorded | None:
    """The newest result that has this image, of the night that gave it the tag if there is one.

    The host and the namespace do not count, since a cluster may pull from a mirror.
    """
    name, _, tag = DIGEST.sub("", reference).rstrip("@").rpartition("/")[2].partition(":")
    named = [image for image in images if store.images.name(image).rpartition("/")[2] == name]
    wanted = [*DIGEST.findall(reference), tag or name][0]
    for image in named or images:
        if (DIGEST.fullmatch(wanted) or TAG.fullmatch(wanted)) and (digest := store.images.digest(image, wanted)):
            return _newest_result(store, image, digest, tag if named else wanted.removeprefix(digest))
    if ":" in reference:
        raise UsageError(f"no image of the project is {reference}; it may have been pruned")
    return None  # a bare word is more likely a cell than a tag


def _newest_result(store: Store, image: str, digest: str, tag: str) -> Recorded:
    own_tag = store.images.labels(image, digest).get(_BUILD_LABEL)  # a node may name one platform of an index
    newest = None
    for night in map(store.records.merged, store.records.runs_back()):
        for result in reversed(night.results):
            is_its_index = result.own_tag == own_tag and digest in store.images.children(image, result.digest or digest)
            if result.digest and result.image == image and (result.digest == digest or is_its_index):
                recorded = Recorded(night.lock.date, result, result.digest)
                if not tag or tag in map(tag_of, result.tags):
                    return recorded
                newest = newest or recorded  # as for a promoted tag, which is in no night
    if not newest:
        raise UsageError(f"no record has {store.images.reference(image, digest)}")
    return newest
