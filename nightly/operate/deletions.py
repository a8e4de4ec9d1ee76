"""Lists what a prune deletes, given what the inventory keeps: tags and images, caches, mirrors, records and logs."""

import contextlib
import functools
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from nightly.cache.prune import CachePruner
from nightly.check.slurm_images import converted_images, remove_converted
from nightly.config.lock import night_name
from nightly.config.validate import OWN_TAG_PREFIX
from nightly.operate.inventory import Inventory
from nightly.publish.reconcile import Reconciler
from nightly.publish.restore import NOTICE_LIFE
from nightly.records import kinds
from nightly.records.history import Tag
from nightly.records.kinds import BISECT_SCOPE, DoomedImage, Pruned, split_scope
from nightly.registry.images import SIGNATURE_TAG, Images, delete_signatures, index_tag
from nightly.registry.repository import DeletionRefused, placeholder
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError, logger
from nightly.support.state import State

_OWN_TAG = re.compile(
    rf"(?P<build>{OWN_TAG_PREFIX}(?P<key>[0-9a-f]{{32}})(-[0-9a-f]{{12}})?(-g[0-9a-f]+)?)"
    r"(\.(?P<scope>[a-z0-9-]+))?(?P<rest>_.+)?"
)
_LEGACY_FORCED = "_forced-"  # in the second tag that earlier releases gave a forced or refreshed build
_FEW_TAGS = 100


@dataclass(frozen=True, slots=True, eq=False)
class Deletion:
    """What to delete, why, and how."""

    kind: Literal["tag", "image", "cache", "mirror", "record", "logs"]
    name: str
    why: str
    do: Callable[[], object]
    engine_copies: tuple[str, ...] = ()  # what builds and checks may have left of it in the local engine
    images: tuple[DoomedImage, ...] = ()  # it is called off if a run has begun to use one of these


class ImagePruner:
    """Works out what may go from one image's repository, without touching another's tag or breaking a kept image."""

    def __init__(self, inventory: Inventory, image: str, *, exact: bool) -> None:
        """Unless `exact`, a repository with many tags is judged by its records, and not by a request for each tag."""
        self._inventory, self._image, self._images = inventory, image, inventory.store.images
        self._kept = [entry for entry in inventory.kept if entry.job_id.image == image]
        self._dropped = [entry for entry in inventory.dropped if entry.job_id.image == image]
        self._keys = {entry.digest: entry.key for entry in (*self._dropped, *self._kept)}
        tags = list(self._images.tags(image))
        self._exact = exact or len(tags) <= _FEW_TAGS
        self._signed = {tag.partition(".")[0] for tag in tags if SIGNATURE_TAG.fullmatch(tag)}  # as `index_tag`
        self.digests = self._digests_of([tag for tag in tags if not SIGNATURE_TAG.fullmatch(tag)])
        self.gone_digests: set[str] = set()
        self.backups: dict[str, list[str]] = {}

    def _digests_of(self, tags: list[str]) -> dict[str, str]:
        known: dict[str | None, str | None] = {}
        if not self._exact:
            # An unknown own tag stands for itself.
            known = {tag: tag for tag in tags if _OWN_TAG.fullmatch(tag) and _LEGACY_FORCED not in tag}
            for entry in (*self._dropped, *self._kept):
                if entry.digest:
                    known |= dict.fromkeys([*entry.dated_tags, entry.own_tag], entry.digest)
        unknown = [tag for tag in tags if tag not in known]
        known.update(zip(unknown, self._look_up(unknown), strict=True))
        return {tag: digest for tag in tags if (digest := known[tag])}

    def _look_up(self, tags: list[str]) -> list[str | None]:
        return stop.in_parallel(functools.partial(self._images.digest, self._image), tags)

    def deletions(self) -> Iterator[Deletion]:
        """Single tags of images that stay, and then whole images."""
        doomed, untagged = self._doomed_public_tags(), self._untagged()
        doomed |= self._doomed_own_tags(doomed)
        if not (doomed or untagged):
            return
        still_tagged = {digest for tag, digest in self.digests.items() if tag not in doomed}
        # A kept image's parent may be in no other record that is kept.
        needed = self._inventory.needed.intersection([*self.digests.values(), *self._keys])
        protected = self._with_children(still_tagged | needed)
        going: dict[str, list[str]] = {digest: [] for digest in untagged - protected}  # each image with its tags
        for tag, why in sorted(doomed.items()):
            digest, name = self.digests[tag], f"{self._images.name(self._image)}:{tag}"
            if digest in protected:
                untag = functools.partial(self._images.untag, self._image, tag)
                yield Deletion("tag", name, why, untag, images=(self._doomed(digest, [tag]),))
            else:
                going.setdefault(digest, []).append(tag)
        yield from self._whole_images(going, doomed, protected)

    def _whole_images(
        self, going: dict[str, list[str]], doomed: dict[str, str], protected: set[str]
    ) -> Iterator[Deletion]:
        images, image = self._images, self._image
        part_of: dict[str, list[DoomedImage]] = defaultdict(list)
        for digest, tags in going.items():
            parts = [*(self._with_children([digest]) - protected - {digest}), digest]  # in the order to restore them
            for part in parts:
                part_of[part].append(self._doomed(digest, tags))
            if self._exact:  # the manifests have all been read by now
                backups = [images.backup(image, part) for part in parts]
                self.backups[images.reference(image, digest)] = list(filter(None, backups))
        self.gone_digests = set(part_of)

        # An index goes before its children: some registries refuse to delete what an index names.
        for digest in sorted(part_of, key=lambda one: (not self._children(one), going.get(one, []), one)):
            tags, reference = going.get(digest, []), images.reference(image, digest)
            names = [f"{images.name(image)}:{tag}" for tag in tags]
            why = "it has no tag left" if digest in going else "part of an index"
            if tags:
                why = doomed[min(tags, key=lambda tag: tag.startswith(OWN_TAG_PREFIX))]  # a public one names the night
            copies = (*names, reference) if self._inventory.store.registry else ()
            delete = functools.partial(self._delete, digest)
            yield Deletion("image", ", ".join(names) or reference, why, delete, copies, tuple(part_of[digest]))

    def _delete(self, digest: str) -> None:
        """Signatures go first, so that a prune that is killed leaves none without its image."""
        if index_tag(digest) in self._signed or self._inventory.project.config.sign:
            delete_signatures(self._images, self._image, digest)
        self._images.delete(self._image, digest)

    def _doomed(self, digest: str, tags: list[str]) -> DoomedImage:
        own = list(filter(None, map(_OWN_TAG.fullmatch, tags)))
        keys = frozenset(filter(None, [self._keys.get(digest), *(match["key"] for match in own)]))
        return DoomedImage(image=self._image, digest=digest, keys=keys, own_tags=tuple(match[0] for match in own))

    def _doomed_public_tags(self) -> dict[str, str]:
        """The tags that only dropped results have, each with the reason."""
        kept = {tag for entry in self._kept for tag in (*entry.dated_tags, *entry.moving_tags)}
        doomed = {}
        for entry in self._dropped:
            for tag in self._inventory.tags_that_go_with(entry) - kept:
                # A tag that names another image has become somebody else's.
                if tag in self.digests and self.digests[tag] in (entry.digest, placeholder(tag).digest):
                    doomed[tag] = self._inventory.why_dropped(entry)
        return doomed

    def _doomed_own_tags(self, public: Collection[str]) -> dict[str, str]:
        """The own tags of the project's builds that no kept result has, or is built on."""
        needed, keys = self._inventory.needed, {entry.key for entry in (*self._dropped, *self._kept)}
        own = {tag: match for tag in self.digests if (match := _OWN_TAG.fullmatch(tag))}
        if self._inventory.has_unreadable_records:  # such a record may name any image that is not known to be old
            old = {self.digests[tag] for tag in public}
            old -= {self.digests[tag] for tag in self.digests.keys() - own.keys() - set(public)}
            own = {tag: match for tag, match in own.items() if self.digests[tag] in old}
        doomed = {}
        for tag, match in own.items():
            if needed.intersection(
                [self.digests[tag], match["key"], None if _LEGACY_FORCED in tag else match["build"]]
            ):
                continue
            if match["key"] in keys:
                doomed[tag] = "no kept night has this build"
            elif match["scope"] == BISECT_SCOPE:
                doomed[tag] = "left by bisect"
        return doomed

    def _untagged(self) -> set[str]:
        """The dropped images whose tags have all gone to others. It is the last chance when their records go."""
        inventory = self._inventory
        if not self._exact or inventory.has_unreadable_records:
            return set()
        digests = {entry.digest for entry in self._dropped if not inventory.is_shown(entry.scope, entry.night)}
        return set(filter(None, self._look_up(sorted(filter(None, digests - set(self.digests.values()))))))

    def _children(self, digest: str) -> list[str]:
        return self._images.children(self._image, digest) if self._exact else []

    def _with_children(self, digests: Iterable[str]) -> set[str]:
        found = set(digests)
        if self._exact:
            below = {child for children in stop.in_parallel(self._children, sorted(found)) for child in children}
            if below:
                found |= self._with_children(below)
        return found


def of_caches(inventory: Inventory, state: State) -> Iterator[Deletion]:
    """The caches that no later night would use."""
    entries = [entry for run in inventory.own.values() for entry in run.entries]
    recorded = {entry.job_id for entry in entries}
    built = {entry.job_id for entry in entries if entry.own_tag or entry.digest}
    spent = {entry.generation for entry in entries} - inventory.needed
    pruner = CachePruner(inventory.project, inventory.store, recorded, built, inventory.scope_is_over, spent)
    for cache in pruner.stale(state):
        yield Deletion("cache", cache.name, cache.why, cache.delete)


class RecordPruner:
    """Works out which documents go, by the column `pruned` of the table of kinds."""

    def __init__(self, inventory: Inventory, gone_digests: Iterable[str], present_digests: Iterable[str]) -> None:
        self._inventory = inventory
        self._gone_images = set(map(kinds.digest_id, gone_digests))
        recorded = filter(None, (entry.digest for entry in (*inventory.kept, *inventory.dropped)))
        self._known_images = set(map(kinds.digest_id, [*present_digests, *recorded]))
        configured = {cell.name for cell in inventory.project.cells}
        self._retired = {(Pruned.WITH_JOB, kinds.job_id(job_id)): job_id.cell for job_id in inventory.retired}
        for cell in set(self._retired.values()) - configured:
            self._retired[Pruned.WITH_CELL, kinds.cell_id(cell)] = cell
        self._shared_nights = {(run.scope, run.night) for run in inventory.foreign.values()}
        self._scope_is_over = functools.cache(inventory.scope_is_over)
        self._night_is_over = functools.cache(inventory.night_is_over)

    def deletions(self) -> Iterator[Deletion]:
        """A night's runs go last, since only they tell a later prune whose night it was."""
        records = self._inventory.store.records
        names = (name for name in self._inventory.names if name not in self._inventory.foreign)
        for name in sorted(names, key=lambda name: (kinds.parse(name)[1] is kinds.RUN, name)):
            if why := self._why_it_goes(name):
                yield Deletion("record", name, sys.intern(why), functools.partial(records.documents.delete, name))

    def _why_it_goes(self, name: str) -> str:
        scope, kind, document_id = kinds.parse(name)
        if not kind:
            return ""
        if self._scope_is_over(scope):
            return f"the scope {scope} is over"
        if night := kinds.night_of(name):
            return f"nothing of night {night} is kept" if self._goes_with_night(name, scope, night) else ""
        if not scope and (cell := self._retired.get((kind.pruned, document_id))):
            return f"{cell} has been retired"
        return self._why_it_is_spent(kind.pruned, name, document_id)

    def _why_it_is_spent(self, rule: Pruned, name: str, document_id: str) -> str:
        image = document_id.partition("-")[0]
        if rule is Pruned.WITH_IMAGE and image in self._gone_images:
            return "its image goes"
        if rule is Pruned.AFTER_IMAGE and image not in self._known_images and not self._inventory.is_busy:
            return "its image is gone, and in no record"
        if rule is Pruned.AFTER_A_WEEK and document_id < night_name(now() - NOTICE_LIFE):
            return "it is over a week old"
        return "its tags have moved on" if name in self._inventory.spent_retags else ""

    def _goes_with_night(self, name: str, scope: str, night: str) -> bool:
        inventory, kind = self._inventory, kinds.parse(name)[1]
        if kind and kind.pruned is Pruned.AFTER_NIGHT and inventory.is_shown(scope, night):
            return False
        # Of a night that another project shares, only the runs are known to be this project's.
        is_ours = kind is kinds.RUN or (scope, night) not in self._shared_nights
        return is_ours and self._night_is_over(scope, night) and name not in inventory.store.records.unreadable


def of_logs(inventory: Inventory, state: State) -> Iterator[Deletion]:
    """This machine's log folders of the nights and scopes that are over."""
    for folder in sorted(state.logs.glob("*/")):
        scope, date = split_scope(folder.name)
        over = inventory.scope_is_over(scope)
        if re.fullmatch(r"\d{8}", date) and (over or inventory.night_is_over(scope, date)):
            why = f"the scope {scope} is over" if over else f"nothing of night {date} is kept"
            yield Deletion("logs", str(folder), why, functools.partial(shutil.rmtree, folder))


def of_lanes(inventory: Inventory, state: State) -> Iterator[Deletion]:
    """The images that Slurm lanes have converted. The last good ones stay, since checks compare with them."""
    current = {good.digest for good in inventory.history.currents().values()}
    for digest, path in converted_images(inventory.project.config, state, inventory.store.project):
        if digest not in current:
            yield Deletion("cache", str(path), "it is no last good image", functools.partial(remove_converted, path))


def of_mirrors(inventory: Inventory) -> Iterator[Deletion]:
    """One deletion for each image in each mirror. If one fails, the records stay, and so a later prune tries again."""
    kept = {(entry.job_id.image, tag) for entry in inventory.kept for tag in (*entry.dated_tags, *entry.moving_tags)}
    dropped: dict[str, dict[str, tuple[str | None, ...]]] = defaultdict(dict)  # digests by image and tag
    for entry in inventory.dropped:
        tags = dropped[entry.job_id.image]
        for tag in inventory.tags_that_go_with(entry):
            if not entry.scope and (entry.job_id.image, tag) not in kept:
                tags[tag] = (*tags.get(tag, ()), entry.digest)
    for address in inventory.store.mirrors(inventory.project.config):
        mirror = inventory.store.elsewhere(address)
        for image, tags in sorted(dropped.items()):
            names = set(tags)
            with contextlib.suppress(NightlyError):  # which the deletion meets again
                names.intersection_update(mirror.tags(image))
            if names:
                name = ", ".join(f"{mirror.name(image)}:{tag}" for tag in sorted(names))
                delete = functools.partial(_prune_mirror, inventory, mirror, image, tags)
                yield Deletion("mirror", name, "the registry drops it", delete)


def _prune_mirror(
    inventory: Inventory, mirror: Images, image: str, dropped: Mapping[str, Collection[str | None]]
) -> None:
    main = inventory.store.images
    with _as_the_mirrors_own_fault(mirror.name(image)):
        tags = [tag for tag in mirror.tags(image) if not SIGNATURE_TAG.fullmatch(tag)]
        digests = dict(zip(tags, stop.in_parallel(lambda tag: mirror.digest(image, tag) or "", tags), strict=True))
        going = {tag for tag in tags if digests[tag] in dropped.get(tag, ()) and not main.digest(image, tag)}
        staying = set(filter(None, map(digests.get, digests.keys() - going)))
        staying.update(*(mirror.children(image, digest) for digest in list(staying)))
        for tag in sorted(going):
            # The main registry may keep the image under another tag, which a night is copying right now.
            if digests[tag] in staying or main.digest(image, digests[tag]):
                mirror.untag(image, tag)
            else:
                _delete_from_mirror(mirror, image, digests[tag], staying)
        # A night may have brought some back meanwhile.
        back = [Tag(image, tag) for tag in sorted(going.intersection(main.tags(image)))]
        Reconciler(inventory.store, inventory.project.config).mirrors.follow(back)


def _delete_from_mirror(mirror: Images, image: str, digest: str, staying: set[str]) -> None:
    if mirror.digest(image, digest):  # else it went with another of its tags
        for part in (digest, *(set(mirror.children(image, digest)) - staying)):
            delete_signatures(mirror, image, part)
            mirror.delete(image, part)


@contextlib.contextmanager
def _as_the_mirrors_own_fault(name: str) -> Iterator[None]:
    """What a mirror does must not make the prune give up on the main registry."""
    try:
        yield
    except DeletionRefused as refusal:
        logger.warning(f"the mirror {name} keeps its old images: {refusal}")
    except NightlyError as error:
        raise NightlyError(f"cannot prune the mirror {name}: {error}") from None
