"""Has the mirrors follow a prune: a tag that leaves the main registry leaves them too."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator

from nightly.publish.reconcile import Reconciler
from nightly.publish.wanted import Tag
from nightly.registry.copying import SIGNATURE_TAG, signature_digests
from nightly.registry.images import Images, RegistryImages
from nightly.registry.repository import DeletionRefused
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.log import logger
from nightly.support.reference import tag_of
from nightly.upkeep.deletions import Deletion
from nightly.upkeep.inventory import Inventory


def of_mirrors(inventory: Inventory) -> Iterator[Deletion]:
    """One deletion for each image in each mirror. If one fails, the records stay, and so a later prune tries again."""
    store, kept = inventory.store, {tag for result in inventory.kept for tag in result.tags}
    dropped: dict[str, dict[str, set[str | None]]] = defaultdict(lambda: defaultdict(set))  # digests by image and tag
    for result, _, _ in inventory.scopes[""].dropped:
        references = result.tags if result.job_id in inventory.retired else result.dated_tags
        for reference in set(references) - kept:
            dropped[result.image][tag_of(reference)].add(result.digest)
    for address in inventory.project.config.mirrors if store.in_registry else ():
        mirror = store.elsewhere(address)
        for image, tags in sorted(dropped.items()):
            name = ", ".join(f"{mirror.name(image)}:{tag}" for tag in sorted(tags))
            follow = functools.partial(_follow, inventory, mirror, image, tags)
            yield Deletion("mirror", name, "the registry drops it", follow)


def _follow(inventory: Inventory, mirror: Images, image: str, dropped: dict[str, set[str | None]]) -> None:
    main = inventory.store.images
    with _as_the_mirrors_own_fault(mirror.name(image)):
        tags = [tag for tag in mirror.tags(image) if not SIGNATURE_TAG.fullmatch(tag)]
        digests = dict(zip(tags, stop.in_parallel(functools.partial(mirror.digest, image), tags), strict=True))
        going = {tag for tag in tags if digests[tag] in dropped.get(tag, ()) and not main.digest(image, tag)}
        staying = {digest for tag, digest in digests.items() if digest and tag not in going}
        staying.update(*(mirror.children(image, digest) for digest in list(staying)))
        for tag in sorted(going):
            digest = digests[tag] or ""
            # The main registry may keep the image under another tag, which a night is copying right now.
            if digest in staying or main.digest(image, digest):
                mirror.untag(image, tag)
            elif mirror.digest(image, digest):
                _delete(mirror, image, [digest, *(set(mirror.children(image, digest)) - staying)])
        # A night may have brought some back meanwhile.
        back = [Tag(image, tag) for tag in sorted(set(main.tags(image)) & going)]
        Reconciler(inventory.store, inventory.project.config).mirror(back)


def _delete(mirror: Images, image: str, digests: Collection[str]) -> None:
    for digest in digests:
        signatures = signature_digests(mirror.repository(image), digest) if isinstance(mirror, RegistryImages) else []
        for one in (*signatures, digest):
            mirror.delete(image, one)


@contextlib.contextmanager
def _as_the_mirrors_own_fault(name: str) -> Iterator[None]:
    """What a mirror does must not make the prune give up on the main registry."""
    try:
        yield
    except DeletionRefused as refusal:
        logger.warning(f"the mirror {name} keeps its old images: {refusal}")
    except NightlyError as error:
        raise NightlyError(f"cannot prune the mirror {name}: {error}") from None
