"""Works out which tags and images may go without touching another's tag or breaking a kept image."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from nightly.config.validate import OWN_TAG_PREFIX
from nightly.publish.signing import SIGNATURE_TAG, signature_digests
from nightly.records.kinds import BISECT_SCOPE
from nightly.records.notes import DoomedImage
from nightly.registry.repository import placeholder
from nightly.support import stop
from nightly.support.reference import tag_of
from nightly.upkeep.deleting import Deletion
from nightly.upkeep.inventory import Inventory

_OWN_TAG = re.compile(rf"{OWN_TAG_PREFIX}(?P<key>[0-9a-f]{{32}})(-[0-9a-f]{{12}})?(\.(?P<scope>[a-z0-9-]+))?(_.+)?")
_FEW_TAGS = 100


class ImagePruner:
    """The deletions in one image's repository."""

    def __init__(self, inventory: Inventory, image: str, exact: bool) -> None:
        """Unless `exact`, a repository with many tags is judged by its records, and not by a request for each tag."""
        self._inventory, self._image, self._images = inventory, image, inventory.store.images
        tags = self._images.tags(image)
        self._exact = exact or len(tags) <= _FEW_TAGS
        self._signed = {tag[7:71] for tag in tags if SIGNATURE_TAG.fullmatch(tag)}
        self._digests = self._look_up([tag for tag in tags if not SIGNATURE_TAG.fullmatch(tag)])
        self._dropped = [
            (scope, dropped)
            for scope, retained in inventory.scopes.items()
            for dropped in retained.dropped
            if dropped.result.image == image
        ]
        self.gone_digests: set[str] = set()
        self.backups: dict[str, list[str]] = {}

    def _look_up(self, tags: list[str]) -> dict[str, str]:
        recorded: dict[str, str] = {}
        if not self._exact:
            recorded = {tag: tag for tag in tags if _OWN_TAG.fullmatch(tag)}  # an unknown one stands for itself
            dropped = (one.result for retained in self._inventory.scopes.values() for one in retained.dropped)
            for result in (*dropped, *self._inventory.kept):
                if result.image == self._image and result.digest:
                    dated = [tag_of(tag) for tag in result.tags if tag not in result.moving_tags]
                    recorded |= dict.fromkeys([*dated, result.own_tag or ""], result.digest)
        unknown = [tag for tag in tags if tag not in recorded]
        looked_up = stop.in_parallel(functools.partial(self._images.digest, self._image), unknown)
        found = {**recorded, **dict(zip(unknown, looked_up, strict=True))}
        return {tag: digest for tag in tags if (digest := found[tag])}

    def deletions(self) -> Iterator[Deletion]:
        """Single tags of images that stay, and then whole images."""
        doomed, untagged = self._doomed_tags(), self._untagged()
        if not (doomed or untagged):
            return
        images, image = self._images, self._image
        roots = {digest for tag, digest in self._digests.items() if tag not in doomed}
        protected = self._with_children(roots | self._inventory.kept_digests(image))
        tags_of: dict[str, list[str]] = defaultdict(list, {digest: [] for digest in untagged - protected})
        for tag, why in sorted(doomed.items()):
            if self._digests[tag] in protected:
                untag, affected = functools.partial(images.untag, image, tag), self._doomed(self._digests[tag], [tag])
                yield Deletion("tag", f"{images.name(image)}:{tag}", why, untag, images=(affected,))
            else:
                tags_of[self._digests[tag]].append(tag)
        self.gone_digests = self._with_children(tags_of) - protected
        part_of: dict[str, list[DoomedImage]] = defaultdict(list)
        for digest, tags in tags_of.items():
            parts = sorted(self._with_children([digest]) - protected, key=lambda part: part == digest)
            for part in parts:
                part_of[part].append(self._doomed(digest, tags))
            if self._exact:  # the manifests have all been read by now
                self.backups[images.reference(image, digest)] = [b for p in parts if (b := images.backup(image, p))]
        # An index goes before its children: some registries refuse to delete what an index names.
        for digest in sorted(self.gone_digests, key=lambda one: (not self._children(one), tags_of.get(one, []), one)):
            tags = sorted(tags_of.get(digest, []), key=lambda tag: bool(_OWN_TAG.match(tag)))
            names = sorted(f"{images.name(image)}:{tag}" for tag in tags)
            yield Deletion(
                kind="image",
                name=", ".join(names) or images.reference(image, digest),
                why=doomed[tags[0]] if tags else "it has no tag left" if digest in untagged else "part of an index",
                do=functools.partial(self._delete, digest),
                engine_copies=(*names, images.reference(image, digest)) if self._inventory.store.registry else (),
                images=tuple(part_of[digest]),
            )

    def _delete(self, digest: str) -> None:
        """Signatures go first, so that a prune that is killed leaves none without its image."""
        registry = self._inventory.store.registry
        if registry and (digest[7:] in self._signed or self._inventory.project.config.sign):
            for signature in signature_digests(registry.repository(self._image), digest):
                self._images.delete(self._image, signature)
        self._images.delete(self._image, digest)

    def _doomed(self, digest: str, tags: list[str]) -> DoomedImage:
        own = [found for tag in tags if (found := _OWN_TAG.fullmatch(tag))]
        keys = frozenset(found["key"] for found in own) | self._dropped_keys.get(digest, set())
        return DoomedImage(image=self._image, digest=digest, keys=keys, own_tags=tuple(found[0] for found in own))

    @functools.cached_property
    def _dropped_keys(self) -> dict[str | None, set[str]]:
        """The keys of the dropped results, by their digests."""
        keys: dict[str | None, set[str]] = defaultdict(set)
        for _, (result, _) in self._dropped:
            keys[result.digest].update(filter(None, [result.key]))
        return keys

    def _doomed_tags(self) -> dict[str, str]:
        """The tags that go, each with the reason."""
        inventory = self._inventory
        kept_tags = {tag for result in inventory.kept for tag in result.tags}
        doomed: dict[str, str] = {}
        for scope, (result, why) in self._dropped:
            moving = () if scope or result.job_id in inventory.retired else result.moving_tags
            for tag in (tag_of(reference) for reference in set(result.tags) - kept_tags - set(moving)):
                if self._digests.get(tag) in (result.digest, placeholder(tag).digest):  # or someone made it theirs
                    doomed[tag] = why
        dropped_keys = {key for keys in self._dropped_keys.values() for key in keys}
        # A record that cannot be read may name any image, unless all the image's public tags are known to be old.
        losing = {self._digests[tag] for tag in doomed}
        losing -= {digest for tag, digest in self._digests.items() if tag not in doomed and not _OWN_TAG.match(tag)}
        for tag, digest in self._digests.items():
            own = _OWN_TAG.fullmatch(tag)
            if own and own["key"] not in inventory.kept_keys and (digest in losing or not inventory.has_blind_spot):
                if own["key"] in dropped_keys:
                    doomed[tag] = "no kept night has this key"
                elif own["scope"] == BISECT_SCOPE:
                    doomed[tag] = "left by bisect"
        return doomed

    def _untagged(self) -> set[str]:
        """The dropped images whose tags have all gone to others, as after --force."""
        if not self._exact or self._inventory.has_blind_spot:
            return set()
        candidates = sorted(filter(None, self._dropped_keys.keys() - set(self._digests.values())))
        return set(filter(None, stop.in_parallel(functools.partial(self._images.digest, self._image), candidates)))

    def _children(self, digest: str) -> list[str]:
        return self._images.children(self._image, digest) if self._exact else []

    def _with_children(self, digests: Iterable[str]) -> set[str]:
        found = sorted(digests)
        below = {child for some in stop.in_parallel(self._children, found if self._exact else []) for child in some}
        return set(found) | (self._with_children(below) if below else set())
