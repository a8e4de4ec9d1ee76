"""Joins the runs of a night into one record."""

from collections.abc import Iterable, Mapping, Sequence

from nightly.config.lock import Lock
from nightly.records.inputs import built_from
from nightly.records.queries import lane_times
from nightly.records.record import JobId, Record, Result


def merge(lock: Lock, runs: Iterable[Record]) -> Record:
    """Each job's latest result wins, but an interrupted or repeated run erases nothing."""
    by_time = sorted(runs, key=lambda run: run.updated)
    newest_editions = {run.run or id(run): run for run in by_time}
    ordered = sorted(newest_editions.values(), key=lambda run: run.updated)
    every = [result for run in ordered for result in run.images]
    latest, replaced = _latest(every)
    attempts = [*(result for run in ordered for result in run.attempts), *replaced]
    return Record(
        lock=_as_built(lock, ordered, latest),
        images=list(latest.values()),
        attempts=attempts,
        shards=[shard for run in ordered for shard in run.shards],
        lanes=lane_times([*attempts, *every]),
        warnings=list(dict.fromkeys(warning for run in ordered for warning in run.warnings)),
        # A killed run never says that it has ended; it has once others have finished its work.
        running=any(run.running and not _overtaken(run, latest) for run in ordered),
        updated=ordered[-1].updated if ordered else lock.time,
    )


def _latest(results: Sequence[Result]) -> tuple[dict[JobId, Result], list[Result]]:
    """Each job's result, and the finished ones that it has replaced."""
    latest = {result.job_id: result for result in results}
    keys = {job_id: result.key for job_id, result in latest.items()}
    ended: dict[JobId, Result] = {}
    replaced = []
    for _, _, result in sorted((result.finished, n, result) for n, result in enumerate(results) if result.finished):
        earlier = ended.get(result.job_id)
        # A result for another key comes of commits or a recipe that the night has left behind.
        if result.key != keys[result.job_id]:
            replaced.append(result)
        elif not earlier:
            ended[result.job_id] = result
        elif (earlier.status, result.status) != ("failed", "blocked"):  # the failure says more
            replaced.append(earlier)
            ended[result.job_id] = _with_build_of(earlier, result)
    return latest | ended, replaced


def _with_build_of(earlier: Result, later: Result) -> Result:
    """A run that reused an image of its own night must not erase what the build took."""
    if earlier.digest != later.digest or later.spans or not earlier.spans:
        return later
    result = later.model_copy()
    result.take_build_of(earlier)
    if later.good:
        result.end("built", earlier.reason if earlier.good else later.reason)
    return result


def _as_built(lock: Lock, runs: Iterable[Record], latest: Mapping[JobId, Result]) -> Lock:
    """The night's lock, with the holds and repairs that its results have under `cells`."""
    # Only the run's own lock has the patch files of a repair.
    locks = {result.job_id: run.lock for run in runs for result in run.images}
    built = lock
    for result in sorted(latest.values(), key=lambda result: len(result.held)):
        own = locks[result.job_id]
        if own.time == lock.time and (result.held or own != lock):
            view, used = built.for_cell(result.cell).model_copy(), built_from(result, own)
            view.sources = view.sources | {name: used.sources[name] for name in result.inputs.sources}
            view.bases, view.held = view.bases | (result.locked_bases or {}), view.held | result.held
            built = built.with_cell(result.cell, view)
    return built


def _overtaken(run: Record, latest: Mapping[JobId, Result]) -> bool:
    ends = [latest[result.job_id].finished for result in run.images if not result.finished]
    return bool(ends) and all(end and end > run.updated for end in ends)
