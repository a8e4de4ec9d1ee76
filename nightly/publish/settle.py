"""Makes sure, once a run has stored its record, that no slow write has left a moving tag on the wrong image.

A registry has no compare-and-swap, so a write can land after a newer night's. But every run reads again after its own
last write, and so whichever ends last sees both.
"""

import functools
from collections.abc import Collection, Iterable
from datetime import datetime

from nightly.records.record import JobId, LastGood
from nightly.records.records import passes
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.reference import tag_of

_ROUNDS = 5  # a correction is a write too, and has to be read again


def settle(store: Store, claims: Collection[LastGood], sharing: Collection[JobId] = ()) -> None:
    """Points each claim's last good note and moving tags at the newest image that passed and is not withdrawn.

    A claim is a result that this run made the last good one. `sharing` names other jobs with the same moving tags.
    The store's listing must be newer than the run's last write.
    """
    records = store.records
    job_ids = sorted({*sharing, *(claim.result.job_id for claim in claims)})
    for _ in range(_ROUNDS if claims else 0):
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
        return max(rivals, key=_rank, default=None if withdrawn else claim)

    wrote = False
    best, noted = winner(other for other in good if other.result.job_id == job_id), notes[job_id]
    if best and not (noted and (noted.date, noted.result.digest) == (best.date, best.result.digest)):
        store.records.save_last_good(best)
        wrote = True
    for reference in claim.result.moving_tags:
        holder = winner(other for other in good if reference in other.result.moving_tags) or best
        tag, digest = tag_of(reference), holder.result.digest if holder else None
        if digest and store.images.digest(image, tag) != digest:
            store.images.tag(image, digest, tag)
            wrote = True
    return wrote


def _rank(good: LastGood) -> tuple[datetime, datetime]:
    return good.since, good.written or good.time
