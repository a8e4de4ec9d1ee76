"""Questions about some results or nights that need no history, and read nothing."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from nightly.records.record import JobId, LastGood, Record, Result, Span, Status

RECENT_NIGHTS = 7


def newest(candidates: Iterable[LastGood]) -> LastGood:
    """The one that outranks the others, or of equals the first."""
    return functools.reduce(lambda best, other: other if other.outranks(best) else best, candidates)


def passes(runs: Iterable[Record]) -> list[LastGood]:
    """Every image that these runs published, each as it would be noted as the last good one."""
    return [LastGood.of(run.lock, result, result.finished) for run in runs for result in run.images if result.good]


def stalled_sources(results: Iterable[Result]) -> dict[str, str]:
    """The sources of these images whose newer wheels no longer arrive, each with the reason."""
    return {name: reason for result in results for name, reason in result.stalled.items()}


def cell_status(results: Iterable[Result]) -> Status:
    """The worst status among a cell's images."""
    order: list[Status] = ["failed", "rejected", "blocked", "cancelled", "paused", "build", "built", "reuse", "reused"]
    return min((result.status for result in results), key=order.index)


def lane_times(results: Iterable[Result]) -> dict[str, float]:
    """For each lane and builder, how long at least one thing ran in it."""
    spans: list[Span] = []
    for result in results:
        spans += result.spans
        spans += [outcome.span for outcome in result.outcomes if outcome.span]
    times: dict[str, float] = {}
    busy_until: dict[str, float] = {}
    for span in sorted(spans, key=lambda span: span.started):
        start = max(span.started.timestamp(), busy_until.get(span.lane, 0))
        busy_until[span.lane] = max(start, span.started.timestamp() + span.seconds)
        times[span.lane] = times.get(span.lane, 0) + busy_until[span.lane] - start
    return {lane: round(seconds, 2) for lane, seconds in times.items()}


class Latest(NamedTuple):
    """A job's newest result, and the night that it belongs to."""

    night: Record
    result: Result


def latest_results(nights: Iterable[Record]) -> dict[JobId, Latest]:
    """Each job's newest result. A night with one cell rebuilt by hand hides nothing of the others."""
    # A night that is dated in the future counts from when it ran.
    ordered = sorted(nights, key=lambda night: (min(night.lock.time, night.updated), night.lock.time))
    return {result.job_id: Latest(night, result) for night in ordered for result in night.images}


def newest_results(nights: Sequence[Record], jobs: Collection[JobId] | None) -> dict[JobId, Latest]:
    """The newest result of each job that still counts, among these nights, which come oldest first.

    Those are the newest night's jobs and the configuration's. Without a configuration, the recent nights' stand in.
    """
    counting = {result.job_id for night in nights[-1 if jobs else -RECENT_NIGHTS :] for result in night.images}
    counting.update(jobs or ())
    return {job_id: latest for job_id, latest in latest_results(nights).items() if job_id in counting}
