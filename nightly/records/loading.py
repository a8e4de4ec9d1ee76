"""Reads as much of the records as a history needs, which does not grow with the number of nights."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from nightly.records import kinds, legacy
from nightly.records.history import History, Place, places_of
from nightly.records.kinds import NightBundle
from nightly.records.queries import passes
from nightly.records.record import CheckResult, JobId, LastGood, Result
from nightly.records.records import Records
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.errors import UsageError
from nightly.support.stop import Once

RECENT = 3  # nights; a slow or killed run can leave a note behind these


def load_history(
    store: Store,
    jobs: Collection[JobId] | None = None,
    *,
    dates: Iterable[str] = (),
    recent: int = RECENT,
    claims: Sequence[LastGood] = (),
) -> History:
    """The history of these jobs, or of all: their notes, the recent nights, these dates, and older ones if need be.

    `claims` are passes that may not be stored yet. Only a history of all jobs has the recent `nights` themselves.
    """
    records = store.records
    latest = records.dates()[-recent:]
    read = {*latest, *dates}
    found, nights = list(claims), {}

    def take(date: str) -> None:
        if night := records.runs(date):
            found.extend(_passes(night, jobs))
            if jobs is None and date in latest:
                nights[date] = records.merged(night)

    stop.in_parallel(take, sorted(read))
    history = History(
        notes=_notes(records, jobs),
        passes=found,
        pauses={pause.cell: pause for pause in records.read_all(kinds.PAUSE).values()},
        withdrawn=frozenset(records.scoped("").named(kinds.WITHDRAWN)),
        failures=_failures(records),
        promotions=list(records.read_all(kinds.RETAG).values()),
        nights=[nights[date] for date in sorted(nights)],
    )
    marks = set().union(*map(legacy.withdrawn_commits, history.pauses.values()))
    return with_stand_ins(store, history.withdrawing(marks), read)


def _passes(night: NightBundle, jobs: Collection[JobId] | None) -> list[LastGood]:
    return [good for good in passes(night.runs.values()) if jobs is None or good.result.job_id in jobs]


def _notes(records: Records, jobs: Collection[JobId] | None) -> dict[JobId, LastGood]:
    names = set(records.named(kinds.GOOD))
    if jobs is not None:
        names &= {kinds.GOOD.name(kinds.job_id(job_id)) for job_id in jobs}
    find_night = functools.lru_cache(1)(records.find_night)
    notes = {}
    for note in sorted(records.read_all(kinds.GOOD, sorted(names)).values(), key=lambda note: note.date):
        if note.result.key and legacy.is_incomplete(note.result):
            forced = records.read(kinds.FORCED, kinds.job_id(note.result.job_id))
            note = legacy.complete_note(note, forced, find_night(note.date))
        notes[note.result.job_id] = note
    return notes


def _failures(records: Records) -> Callable[[str], list[CheckResult]]:
    """Reads a digest's failures when they are first asked for. Most digests have none, which the listing tells."""
    listed = defaultdict(set)
    for name in (*records.named(kinds.FAIL), *records.scoped("").named(kinds.FAIL)):
        verdict_id = kinds.parse(name)[2]
        listed[verdict_id.partition("-")[0]].add(verdict_id)
    known: Once[list[CheckResult]] = Once()

    def failures(digest: str) -> list[CheckResult]:
        verdict_ids = listed.get(kinds.digest_id(digest))
        if not verdict_ids:
            return []
        return known(digest, lambda: list(filter(None, map(records.failure, sorted(verdict_ids)))))

    return failures


def with_stand_ins(store: Store, history: History, read: Collection[str] = ()) -> History:
    """Goes back through the nights until each place that an image has lost has the newest image that still exists."""
    unread = [date for date in store.records.dates() if date not in read]
    exists = functools.cache(store.images.digest)
    while True:
        open_places = history.open_places()
        stand_ins = [good.result for good in filter(None, open_places.values())]
        if gone := {result.digest for result in stand_ins if not exists(result.image, result.digest)}:
            history = replace(history, gone=history.gone | gone)
        elif older := _next_candidates(store.records, history, open_places, unread):
            history = replace(history, passes=[*history.passes, *older])
        else:
            return history


def _next_candidates(
    records: Records, history: History, places: dict[Place, LastGood | None], unread: list[str]
) -> list[LastGood]:
    """What the newest unread night offers for these places. It takes the nights that it reads out of `unread`."""
    while unread:
        date = unread.pop()
        wanted = {place for place, holder in places.items() if not holder or holder.date < date}
        if not wanted:
            break
        night = records.runs(date)
        # To ask what an image may take can cost a request, for its failures.
        offered = [good for good in _passes(night, None) if wanted.intersection(places_of(good))] if night else []
        if candidates := [good for good in offered if wanted.intersection(history.may_take(good))]:
            return candidates
    return []


def require_image(store: Store, history: History, result: Result, date: str) -> str:
    """The digest of a result that stands. Any other, or one that was pruned, is an error."""
    where = f"{result.image} in {result.cell}"
    why_not = history.why_not(result)
    if why_not or not result.digest:
        raise UsageError(f"{where} of night {date} was {why_not}; choose another night")
    if not store.images.digest(result.image, result.digest):
        raise UsageError(f"{where} of night {date} has been pruned; `nightly build --night {date}` builds it again")
    return result.digest
