"""Undoes what a prune deleted from under a run that it did not know of.

A prune stores a notice before it deletes, and a run stores its record before it looks for images. Each reads the
other's document again when it ends, so at least one of them sees the overlap, and the notice lets either mend it.
"""

import contextlib
import uuid
from collections.abc import Iterator
from datetime import timedelta

from nightly.config.lock import Lock
from nightly.publish.settle import settle
from nightly.records import kinds
from nightly.records.kinds import in_scope, split_scope
from nightly.records.notes import DoomedImage, PruneNotice
from nightly.records.record import Record, Result
from nightly.records.records import Records, passes
from nightly.records.store import Store
from nightly.support.clock import now
from nightly.support.errors import UsageError
from nightly.support.log import only_warning
from nightly.support.reference import tag_of

NOTICE_LIFE = timedelta(days=7)  # for so long a night takes over from a prune that was killed


def notice_names(records: Records) -> dict[str, bool]:
    """The names of the stored notices, and for each whether it still counts."""
    oldest = f"{now() - NOTICE_LIFE:%y%m%d%H}"
    return {name: name >= kinds.PRUNE.name(oldest) for name in records.scoped("").named(kinds.PRUNE)}


def unknown_runs(records: Records, known: set[str]) -> dict[str, Record]:
    """The records of all scopes' runs, rollbacks and promotions whose names are not among the known ones."""
    found: dict[str, Record] = {}
    for scope in sorted(records.scopes()):
        scoped = records.scoped(scope)
        for kind in (kinds.RUN, kinds.RETAG):
            names = [name for name in scoped.named(kind) if in_scope(scope, name) not in known]
            found |= {in_scope(scope, name): run for name, run in scoped.read_all(kind, names).items()}
    return found


def rescue_all(store: Store) -> None:
    """Acts on every notice in the present listing. As a rule there is none, and this costs no request."""
    names = [name for name, counts in notice_names(store.records).items() if counts]
    for notice in store.records.scoped("").read_all(kinds.PRUNE, names).values():
        rescue(store, notice)


def rescue(store: Store, notice: PruneNotice) -> bool:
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
        with only_warning(f"bring back {reference}, which a prune deleted while it was in use"):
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


def require_image(store: Store, result: Result, date: str) -> str:
    """The digest of a result that passed. One that was pruned or withdrawn is an error."""
    where = f"{result.image} in {result.cell}"
    if store.records.is_withdrawn(result.digest):
        raise UsageError(f"a rollback has withdrawn {where} of night {date}; choose another night")
    if not (result.good and result.digest):
        raise UsageError(f"{where} was {result.status} in night {date}; choose a night in which it passed")
    if not store.images.digest(result.image, result.digest):
        raise UsageError(f"{where} of night {date} has been pruned; `nightly build --night {date}` builds it again")
    return result.digest


@contextlib.contextmanager
def announced(store: Store, lock: Lock, results: list[Result]) -> Iterator[None]:
    """Stores the results, whose `tags` the block will write, so that a prune keeps their images."""
    store.records.write(kinds.RETAG, f"{lock.date}-{uuid.uuid4().hex[:8]}", Record(lock=lock, images=results))
    yield
    store.records.refresh()
    rescue_all(store)
