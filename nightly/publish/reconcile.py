"""Mends what overlapping runs and prunes do to each other's tags, in a registry that has no locks.

A slow write can land after a newer night's. But every run reads again after its own last write, so whichever ends
last sees both, and `reconcile_tags` corrects the moving tags.

A prune stores a notice before it deletes, and a run stores its record before it looks for images. Each reads the
other's document again when it ends, so at least one of them sees an overlap, and `restore_pruned` undoes the deletion.
"""

import contextlib
import functools
import uuid
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, timedelta

from nightly.config.lock import Lock
from nightly.records import kinds
from nightly.records.kinds import in_scope, split_scope
from nightly.records.notes import DoomedImage, PruneNotice
from nightly.records.record import JobId, LastGood, Record, Result
from nightly.records.records import Records, passes
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import UsageError
from nightly.support.log import only_warning
from nightly.support.reference import tag_of

NOTICE_LIFE = timedelta(days=7)  # for so long a night takes over from a prune that was killed
_ROUNDS = 5  # a correction is a write too, and has to be read again


def reconcile_tags(store: Store, claims: Collection[LastGood], sharing: Collection[JobId] = ()) -> None:
    """Points each claim's last good note and moving tags at the newest image that passed and is not withdrawn.

    A claim is a result that this run made the last good one. `sharing` names other jobs with the same moving tags.
    The store's listing must be newer than the run's last write.
    """
    if not claims:
        return
    records = store.records
    job_ids = sorted({*sharing, *(claim.result.job_id for claim in claims)})
    for _ in range(_ROUNDS):
        # Only a later night can outrank a claim, but any night can take the place of one that is withdrawn.
        since = min("" if records.is_withdrawn(claim.result.digest) else claim.date for claim in claims)
        nights = stop.in_parallel(records.runs, [date for date in records.dates() if date >= since])
        notes = dict(zip(job_ids, stop.in_parallel(records.last_good_now, job_ids), strict=True))
        known = [*passes(run for runs in nights for run in runs), *filter(None, notes.values())]
        good = [candidate for candidate in known if not records.is_withdrawn(candidate.result.digest)]
        if not any(stop.in_parallel(functools.partial(_correct, store, good, notes), claims)):
            return
        records.refresh()


def _correct(store: Store, good: list[LastGood], notes: dict[JobId, LastGood | None], claim: LastGood) -> bool:
    """Says whether anything had to be written."""
    job_id, image = claim.result.job_id, claim.result.image
    withdrawn = store.records.is_withdrawn(claim.result.digest)

    def winner(candidates: Iterable[LastGood]) -> LastGood | None:
        rivals = [other for other in candidates if withdrawn or other.outranks(claim)]
        return max(rivals, key=recency, default=None if withdrawn else claim)

    wrote = False
    best, noted = winner(other for other in good if other.result.job_id == job_id), notes[job_id]
    if best and not (noted and (noted.date, noted.result.digest) == (best.date, best.result.digest)):
        store.records.save_last_good(best)
        wrote = True
    for reference in claim.result.moving_tags:
        holder = winner(other for other in good if reference in other.result.moving_tags) or best
        digest = holder.result.digest if holder else None
        if digest and store.images.digest(image, tag_of(reference)) != digest:
            store.images.tag(image, digest, tag_of(reference))
            wrote = True
    return wrote


def recency(good: LastGood) -> tuple[datetime, datetime]:
    """Sorts results by their nights, and within a night by when they were published."""
    return good.since, good.written or good.time


def unknown_runs(records: Records, known: set[str]) -> dict[str, Record]:
    """The records of all scopes' runs, rollbacks and promotions whose names are not among the known ones."""
    found: dict[str, Record] = {}
    for scope in sorted(records.scopes()):
        scoped = records.scoped(scope)
        for kind in (kinds.RUN, kinds.RETAG):
            names = [name for name in scoped.named(kind) if in_scope(scope, name) not in known]
            found |= {in_scope(scope, name): run for name, run in scoped.read_all(kind, names).items()}
    return found


def restore_pruned(store: Store) -> None:
    """Acts on every recent notice in the present listing. As a rule there is none, and this costs no request."""
    records = store.records.scoped("")
    oldest = kinds.PRUNE.name(f"{now() - NOTICE_LIFE:%y%m%d%H}")
    recent = [name for name in records.named(kinds.PRUNE) if name >= oldest]
    for notice in records.read_all(kinds.PRUNE, recent).values():
        restore_from_notice(store, notice)


def restore_from_notice(store: Store, notice: PruneNotice) -> bool:
    """Brings back the images and tags that runs unknown to the prune use. Says whether the notice is still needed."""
    needed = False
    for name, run in unknown_runs(store.records, notice.known_runs).items():
        uses = [(result, doomed) for result in run.images for doomed in notice.images if doomed.is_used_by(result)]
        for result, doomed in uses:
            reference = store.images.reference(doomed.image, doomed.digest)
            restored = False
            with only_warning(f"bring back {reference}, which a prune deleted while it was in use"):
                if _restore_image(store, doomed, notice.backups.get(reference, []), result):
                    _restore_moving_tags(store.scoped(split_scope(name)[0]), run, result)
                restored = True
            needed |= not restored or run.is_alive(now())
    return needed


def _restore_image(store: Store, doomed: DoomedImage, backups: list[str], result: Result) -> bool:
    """Restores the image and the tags that do not move, and says whether the image is there."""
    images, image, digest = store.images, doomed.image, doomed.digest
    tags = []
    if result.image == image:  # and not one that is built on it
        digest = result.digest or digest
        tags = [tag_of(tag) for tag in result.tags if tag not in result.moving_tags]
    if digest == doomed.digest:
        tags += doomed.own_tags
        if not all(images.digest(image, part) for part in (digest, *images.children(image, digest))):
            for backup in backups:
                images.restore(image, backup)
    elif result.good:  # the key was built again, and may have lost its tag
        tags += [tag for tag in doomed.own_tags if tag == result.own_tag]
    if not images.digest(image, digest):
        return False  # a later prune, which knew of the run, has deleted it
    for tag in tags:
        if not images.digest(image, tag):
            images.tag(image, digest, tag)
    return True


def _restore_moving_tags(store: Store, run: Record, result: Result) -> None:
    """A newer night may be moving them right now, so they are reconciled like any night's."""
    if not all(store.images.digest(result.image, tag_of(tag)) for tag in result.moving_tags):
        store.records.refresh()
        reconcile_tags(store, [claim for claim in passes([run]) if claim.result.job_id == result.job_id])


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
def announced(store: Store, lock: Lock, new_tags: Iterable[tuple[Result, list[str]]]) -> Iterator[None]:
    """Stores which references the block will give to these results, so that a prune keeps their images."""
    retag = Record(lock=lock)
    for result, references in new_tags:
        tagged = result.model_copy()
        tagged.tags = references
        tagged.moving_tags = [tag for tag in result.moving_tags if tag in references]
        retag.images.append(tagged)
    store.records.write(kinds.RETAG, f"{lock.date}-{uuid.uuid4().hex[:8]}", retag)
    yield
    store.records.refresh()
    restore_pruned(store)
