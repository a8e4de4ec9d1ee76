"""Lists what a prune deletes, given what the inventory keeps: tags and images, caches, mirrors, records and logs."""

import contextlib
import functools
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from nightly.cache.prune import CachePruner
from nightly.config.validate import OWN_TAG_PREFIX
from nightly.operate.inventory import Inventory
from nightly.publish.reconcile import Reconciler
from nightly.publish.restore import NOTICE_LIFE
from nightly.publish.wanted import Tag
from nightly.records import kinds
from nightly.records.kinds import BISECT_SCOPE, DoomedImage, Pruned, split_scope
from nightly.registry.images import SIGNATURE_TAG, Images, delete_signatures, index_tag
from nightly.registry.repository import DeletionRefused, placeholder
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError, logger
from nightly.support.reference import tag_of
from nightly.support.state import State

_OWN_TAG = re.compile(rf"{OWN_TAG_PREFIX}(?P<key>[0-9a-f]{{32}})(-[0-9a-f]{{12}})?(\.(?P<scope>[a-z0-9-]+))?(_.+)?")
_FEW_TAGS = 100
_ALSO_WITH_SCOPE = (Pruned.WITH_IMAGE, Pruned.WITH_JOB, Pruned.WITH_CELL, Pruned.WITH_SCOPE)


@dataclass(frozen=True)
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
        self._dropped_keys: dict[str | None, set[str]] = defaultdict(set)  # by digest
        for result, _, _ in inventory.dropped:
            if result.image == image:
                self._dropped_keys[result.digest].update(filter(None, [result.key]))
        tags = self._images.tags(image)
        self._exact = exact or len(tags) <= _FEW_TAGS
        self._signed = {tag.partition(".")[0] for tag in tags if SIGNATURE_TAG.fullmatch(tag)}  # as `index_tag`
        self._digests = self._digests_of([tag for tag in tags if not SIGNATURE_TAG.fullmatch(tag)])
        self.gone_digests: set[str] = set()
        self.backups: dict[str, list[str]] = {}

    def _digests_of(self, tags: list[str]) -> dict[str, str]:
        found: dict[str, str | None] = {}
        if not self._exact:
            found = {tag: tag for tag in tags if _OWN_TAG.fullmatch(tag)}  # an unknown one stands for itself
            for result in (*(one.result for one in self._inventory.dropped), *self._inventory.kept):
                if result.image == self._image and result.digest:
                    found |= dict.fromkeys([*map(tag_of, result.dated_tags), result.own_tag or ""], result.digest)
        unknown = [tag for tag in tags if tag not in found]
        found.update(zip(unknown, self._look_up(unknown), strict=True))
        return {tag: digest for tag in tags if (digest := found[tag])}

    def _look_up(self, tags: list[str]) -> list[str | None]:
        return stop.in_parallel(functools.partial(self._images.digest, self._image), tags)

    def deletions(self) -> Iterator[Deletion]:
        """Single tags of images that stay, and then whole images."""
        doomed, untagged = self._doomed_tags(), self._untagged()
        if not (doomed or untagged):
            return
        images, image = self._images, self._image
        still_tagged = {digest for tag, digest in self._digests.items() if tag not in doomed}
        protected = self._with_children(still_tagged | self._inventory.kept_digests(image))
        going: dict[str, list[str]] = {digest: [] for digest in untagged - protected}  # each image with its tags
        for tag, why in sorted(doomed.items()):
            digest = self._digests[tag]
            if digest in protected:
                untag = functools.partial(images.untag, image, tag)
                yield Deletion("tag", f"{images.name(image)}:{tag}", why, untag, images=(self._doomed(digest, [tag]),))
            else:
                going.setdefault(digest, []).append(tag)

        part_of: dict[str, list[DoomedImage]] = defaultdict(list)
        self.gone_digests = self._with_children(going) - protected
        for digest, tags in going.items():
            parts = [*(self._with_children([digest]) - protected - {digest}), digest]  # in the order to restore them
            for part in parts:
                part_of[part].append(self._doomed(digest, tags))
            if self._exact:  # the manifests have all been read by now
                backups = [images.backup(image, part) for part in parts]
                self.backups[images.reference(image, digest)] = list(filter(None, backups))

        # An index goes before its children: some registries refuse to delete what an index names.
        for digest in sorted(self.gone_digests, key=lambda one: (not self._children(one), going.get(one, []), one)):
            tags, reference = going.get(digest, []), images.reference(image, digest)
            names = [f"{images.name(image)}:{tag}" for tag in tags]
            if tags:
                public = [tag for tag in tags if not _OWN_TAG.match(tag)]
                why = doomed[(public or tags)[0]]  # a public tag's reason names the night
            else:
                why = "it has no tag left" if digest in untagged else "part of an index"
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
        keys = frozenset(found["key"] for found in own) | self._dropped_keys.get(digest, set())
        return DoomedImage(image=self._image, digest=digest, keys=keys, own_tags=tuple(found[0] for found in own))

    def _doomed_tags(self) -> dict[str, str]:
        """The tags that go, each with the reason."""
        inventory = self._inventory
        kept_tags = {tag for result in inventory.kept for tag in result.tags}
        doomed: dict[str, str] = {}
        for scope, retained in inventory.scopes.items():
            for result, why, _ in retained.dropped:
                if result.image != self._image:
                    continue
                references = set(result.tags) - kept_tags
                if not scope and result.job_id not in inventory.retired:
                    references -= set(result.moving_tags)
                for tag in map(tag_of, references):
                    if self._digests.get(tag) in (result.digest, placeholder(tag).digest):  # or someone made it theirs
                        doomed[tag] = why

        dropped_keys = {key for keys in self._dropped_keys.values() for key in keys}
        known_to_be_old = {self._digests[tag] for tag in doomed}
        known_to_be_old -= {
            self._digests[tag] for tag in self._digests if tag not in doomed and not _OWN_TAG.match(tag)
        }
        for tag, digest in self._digests.items():
            own = _OWN_TAG.fullmatch(tag)
            if not own or own["key"] in inventory.kept_keys:
                continue
            if inventory.has_unreadable_records and digest not in known_to_be_old:
                continue  # such a record may name any image
            if own["key"] in dropped_keys:
                doomed[tag] = "no kept night has this key"
            elif own["scope"] == BISECT_SCOPE:
                doomed[tag] = "left by bisect"
        return doomed

    def _untagged(self) -> set[str]:
        """The dropped images whose tags have all gone to others, as after --force."""
        if not self._exact or self._inventory.has_unreadable_records:
            return set()
        candidates = sorted(filter(None, self._dropped_keys.keys() - set(self._digests.values())))
        return set(filter(None, self._look_up(candidates)))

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
    own = [result for retained in inventory.scopes.values() for result in retained.kept]
    own += [dropped.result for dropped in inventory.dropped]
    recorded = {result.job_id for result in own} | set(inventory.retired)
    built = {result.job_id for result in own if result.digest or result.spans}
    forces = {result.cache_bust for result in own} - {result.cache_bust for result in inventory.kept}
    forces -= {forced.cache_bust for forced in inventory.store.records.read_all(kinds.FORCED).values()}
    pruner = CachePruner(inventory.project, inventory.store, recorded, built, inventory.scope_is_over, forces)
    for cache in pruner.stale(state):
        yield Deletion("cache", cache.name, cache.why, cache.delete)


def of_records(inventory: Inventory, gone_digests: set[str]) -> Iterator[Deletion]:
    """The documents that go by the column `pruned` of the table of kinds."""
    records = inventory.store.records
    gone_images = {kinds.digest_id(digest) for digest in gone_digests}
    retired_jobs = {kinds.job_id(job_id): job_id.cell for job_id in inventory.retired}
    configured = {cell.name for cell in inventory.project.cells}
    retired_cells = {kinds.cell_id(cell): cell for cell in retired_jobs.values() if cell not in configured}
    shared_nights = {(split_scope(name)[0], run.lock.date) for name, run in inventory.foreign.items()}

    def why_it_goes(name: str) -> str:
        scope, kind, document_id = kinds.parse(name)
        night = kinds.night_of(name)
        if not kind:
            return ""
        if (night or kind.pruned in _ALSO_WITH_SCOPE) and inventory.scope_is_over(scope):
            return f"the scope {scope} is over"
        match kind.pruned:
            case Pruned.WITH_NIGHT if night and inventory.night_is_over(scope, night):
                # Of a night that another project shares, only the runs are known to be this project's.
                is_ours = kind is kinds.RUN or (scope, night) not in shared_nights
                if is_ours and name not in records.unreadable:
                    return f"nothing of night {night} is kept"
            case Pruned.WITH_IMAGE if document_id.partition("-")[0] in gone_images:
                return "its image goes"
            case Pruned.WITH_JOB if not scope and document_id in retired_jobs:
                return f"{retired_jobs[document_id]} has been retired"
            case Pruned.WITH_CELL if not scope and document_id in retired_cells:
                return f"{retired_cells[document_id]} has been retired"
            case Pruned.WITH_TAGS if name in inventory.spent_retags:
                return "its tags have moved on"
            case Pruned.AFTER_A_WEEK if document_id < f"{now() - NOTICE_LIFE:%y%m%d%H}":
                return "it is over a week old"
        return ""

    # A night's runs go last, since only they tell a later prune whose night it was.
    names = sorted(records.names - inventory.foreign.keys(), key=lambda name: (kinds.parse(name)[1] is kinds.RUN, name))
    for name in names:
        if why := why_it_goes(name):
            yield Deletion("record", name, why, functools.partial(records.documents.delete, name))


def of_logs(inventory: Inventory, state: State) -> Iterator[Deletion]:
    """This machine's log folders of the nights and scopes that are over."""
    for folder in sorted(state.logs.glob("*/")):
        scope, date = split_scope(folder.name)
        over = inventory.scope_is_over(scope)
        if re.fullmatch(r"\d{8}", date) and (over or inventory.night_is_over(scope, date)):
            why = f"the scope {scope} is over" if over else f"nothing of night {date} is kept"
            yield Deletion("logs", str(folder), why, functools.partial(shutil.rmtree, folder))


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
            delete = functools.partial(_prune_mirror, inventory, mirror, image, tags)
            yield Deletion("mirror", name, "the registry drops it", delete)


def _prune_mirror(inventory: Inventory, mirror: Images, image: str, dropped: dict[str, set[str | None]]) -> None:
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
                for part in (digest, *(set(mirror.children(image, digest)) - staying)):
                    delete_signatures(mirror, image, part)
                    mirror.delete(image, part)
        # A night may have brought some back meanwhile.
        back = [Tag(image, tag) for tag in sorted(set(main.tags(image)) & going)]
        Reconciler(inventory.store, inventory.project.config).mirror(back)


@contextlib.contextmanager
def _as_the_mirrors_own_fault(name: str) -> Iterator[None]:
    """What a mirror does must not make the prune give up on the main registry."""
    try:
        yield
    except DeletionRefused as refusal:
        logger.warning(f"the mirror {name} keeps its old images: {refusal}")
    except NightlyError as error:
        raise NightlyError(f"cannot prune the mirror {name}: {error}") from None
