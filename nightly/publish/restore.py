"""Brings back what a prune has deleted while a run that it did not know of came to use it.

A prune stores a notice before it deletes, and a run stores its record before it looks for images. Each reads the
other's document again when it ends, so at least one of them sees an overlap, and `restore_pruned` undoes the deletion.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from nightly.config.model import Config
from nightly.publish.reconcile import Reconciler
from nightly.records import kinds
from nightly.records.history import MAIN, Tag
from nightly.records.kinds import DoomedImage, Kind, PruneNotice, Retag, in_scope, split_scope
from nightly.records.loading import load_history
from nightly.records.record import Record, Result
from nightly.records.records import Records
from nightly.records.store import Store
from nightly.support.clock import now
from nightly.support.errors import only_warning
from nightly.support.reference import tag_of

NOTICE_LIFE = timedelta(days=7)  # for so long a night takes over from a prune that was killed


def unknown_runs(records: Records, known: set[str]) -> dict[str, Record]:
    """The records of all scopes' runs, rollbacks and promotions whose names are not among the known ones."""
    found: dict[str, Record] = {}
    for scope in sorted(records.scopes()):
        scoped = records.scoped(scope)
        with_results: list[Kind[Any]] = [kinds.RUN, kinds.RETAG]
        for kind in with_results:
            names = [name for name in scoped.named(kind) if in_scope(scope, name) not in known]
            found |= {in_scope(scope, name): run for name, run in scoped.read_all(kind, names).items()}
    return found


def restore_pruned(store: Store, config: Config) -> None:
    """Acts on every recent notice in the present listing. As a rule there is none, and this costs no request."""
    records = store.records.scoped("")
    oldest = kinds.PRUNE.name(f"{now() - NOTICE_LIFE:%y%m%d%H}")
    recent = [name for name in records.named(kinds.PRUNE) if name >= oldest]
    notices = list(records.read_all(kinds.PRUNE, recent).values())
    for notice in notices:
        restore_from_notice(store, config, notice, notices)


def restore_from_notice(store: Store, config: Config, notice: PruneNotice, others: Sequence[PruneNotice] = ()) -> bool:
    """Brings back the images and tags that runs unknown to the prune use. Says whether the notice is still needed."""
    needed = False
    for name, run in unknown_runs(store.records, notice.known_runs).items():
        # What a later prune deletes in full knowledge of the run stays deleted.
        meant = {doomed.digest for other in others if name in other.known_runs for doomed in other.images}
        for result, doomed in itertools.product(run.results, notice.images):
            if doomed.digest in meant or not doomed.is_used_by(result):
                continue
            reference = store.images.reference(doomed.image, doomed.digest)
            restored = False
            with only_warning(f"bring back {reference}, which a prune deleted while it was in use"):
                scoped = store.scoped(split_scope(name)[0])
                _restore_image(scoped, doomed, notice.backups.get(reference, []))
                if result.image == doomed.image and result.good:  # and it is not one that is built on the image
                    _restore_tags(scoped, config, run, result)
                restored = True
            needed |= not restored or run.is_alive(now())
    return needed


def _restore_image(store: Store, doomed: DoomedImage, backups: list[str]) -> None:
    """Restores an image and its own tags, unless the registry has dropped its layers too."""
    images, image, digest = store.images, doomed.image, doomed.digest
    if not all(images.digest(image, part) for part in (digest, *images.children(image, digest))):
        for backup in backups:
            images.restore(image, backup)
    for tag in doomed.own_tags:
        if images.digest(image, digest) and not images.digest(image, tag):
            images.tag(image, digest, tag)


def _restore_tags(store: Store, config: Config, run: Record, result: Result) -> None:
    """A newer night may be moving the tags right now, so they are reconciled like any night's."""
    if isinstance(run, Retag) and run.to:
        return  # its tags are in another registry
    missing = [tag for tag in result.tags if not store.images.digest(result.image, tag_of(tag))]
    if not (missing and store.images.digest(result.image, result.digest or "")):
        return  # or a later prune, which knew of the run, has deleted it
    reconciler, jobs = Reconciler(store, config), [result.job_id]
    promoted = load_history(store, jobs).promoted_tags()[MAIN]
    for reference in set(missing) - set(result.moving_tags):
        tag = Tag(result.image, tag_of(reference))
        # A later promotion, or a rollback, may have taken the tag from this image.
        if tag not in promoted or promoted[tag].digest == result.digest:
            reconciler.tagger.point(tag, result.digest or "")
    store.records.refresh()
    reconciler.reconcile([result.cell], dates=[run.lock.date])


@contextlib.contextmanager
def announced(store: Store, config: Config, retag: Retag) -> Iterator[None]:
    """Stores which tags the block will give to which images, so that a prune keeps those."""
    store.records.add_retag(retag)
    yield
    store.records.refresh()
    restore_pruned(store, config)
