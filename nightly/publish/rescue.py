"""Undoes what a prune deleted from under a run that it did not know of.

A prune stores a notice before it deletes, and a run stores its record before it looks for images. Each reads the
other's document again when it ends, so at least one of them sees the overlap, and the notice lets either mend it.
"""

import re
from datetime import timedelta

from nightly.publish.settle import settle
from nightly.store.history import passes
from nightly.store.notes import DoomedImage, PruneNotice
from nightly.store.record import Record, Result, now
from nightly.store.records import Records, in_scope, split_scope
from nightly.store.store import Store
from nightly.support.failures import Warn, only_warning
from nightly.support.reference import tag_of

NOTICE_LIFE = timedelta(days=7)  # for so long a night takes over from a prune that was killed
_NOTICE = re.compile(r"prune-(\d{8})-[0-9a-f]+")


def new_notice_name(unique: str) -> str:
    """The name for a notice that is written now."""
    return f"prune-{now():%y%m%d%H}-{unique}"


def notice_names(records: Records) -> dict[str, bool]:
    """The names of the stored notices, and for each whether it still counts."""
    oldest = f"{now() - NOTICE_LIFE:%y%m%d%H}"
    return {
        name: found[1] >= oldest for name in records.scoped("").named("prune-") if (found := _NOTICE.fullmatch(name))
    }


def unknown_runs(records: Records, known: set[str]) -> dict[str, Record]:
    """The records of all scopes' runs, rollbacks and promotions whose names are not among the known ones."""
    found: dict[str, Record] = {}
    for scope in sorted(records.scopes()):
        scoped = records.scoped(scope)
        names = [
            name for name in (*scoped.named("run-"), *scoped.named("retag-")) if in_scope(scope, name) not in known
        ]
        found |= {in_scope(scope, name): run for name, run in scoped.read_all(Record, names).items()}
    return found


def rescue_all(store: Store, warn: Warn) -> None:
    """Acts on every notice in the present listing. As a rule there is none, and this costs no request."""
    names = [name for name, counts in notice_names(store.records).items() if counts]
    for notice in store.records.scoped("").read_all(PruneNotice, names).values():
        rescue(store, notice, warn)


def rescue(store: Store, notice: PruneNotice, warn: Warn) -> bool:
    """Brings back the images and tags that unknown runs use, and says whether the notice may be needed again."""
    runs = unknown_runs(store.records, notice.known_runs)
    uses = [
        (name, result, doomed)
        for name, run in runs.items()
        for result in run.images
        for doomed in notice.images
        if doomed.is_used_by(result)
    ]
    mended = 0
    for name, result, doomed in uses:
        reference = store.images.reference(doomed.image, doomed.digest)
        with only_warning(warn, f"bring back {reference}, which a prune deleted while it was in use"):
            if _bring_back(store, doomed, notice.backups.get(reference, []), result):
                _restore_moving_tags(store.scoped(split_scope(name)[0]), runs[name], result)
            mended += 1
    return mended < len(uses) or any(runs[name].is_alive(now()) for name, _, _ in uses)


def _bring_back(store: Store, doomed: DoomedImage, backups: list[str], result: Result) -> bool:
    """Restores the image and the tags that do not move, and says whether the image is there."""
    itself = result.image == doomed.image  # and not one that is built on it
    images, digest = store.images, (itself and result.digest) or doomed.digest
    tags = [tag_of(tag) for tag in result.tags if itself and tag not in result.moving_tags]
    if digest == doomed.digest:
        tags += doomed.own_tags
        whole = images.digest(doomed.image, digest) and all(
            images.digest(doomed.image, child) for child in images.children(doomed.image, digest)
        )
        for backup in () if whole else backups:
            images.restore(doomed.image, backup)
    elif result.good:  # the key was built again, and may have lost its tag
        tags += [tag for tag in doomed.own_tags if tag == result.own_tag]
    if not images.digest(doomed.image, digest):
        return False  # a later prune, which knew of the run, has deleted it
    for tag in tags:
        if not images.digest(doomed.image, tag):
            images.tag(doomed.image, digest, tag)
    return True


def _restore_moving_tags(store: Store, run: Record, result: Result) -> None:
    """A newer night may be moving them right now, so they go through `settle` like any night's."""
    if not all(store.images.digest(result.image, tag_of(tag)) for tag in result.moving_tags):
        store.records.refresh()
        settle(store, [claim for claim in passes([run]) if claim.result.job_id == result.job_id])
