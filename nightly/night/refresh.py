"""Tries a new generation of a cell's downloads. The cell moves to it only if all its images on it pass."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import replace

from nightly.attempt.model import Attempt
from nightly.config.lock import night_time
from nightly.contents.packages import changed_packages
from nightly.night.context import Context
from nightly.publish.publisher import Publisher
from nightly.records.inputs import Inputs
from nightly.records.record import Generation, JobId, Result
from nightly.support import stop
from nightly.support.errors import NightlyError, logger

_MOST_PACKAGES = 20  # in a warning


class Refresh:
    """The refreshes of one run. It does not begin a generation for a build of `built_elsewhere`."""

    def __init__(self, context: Context, publisher: Publisher, built_elsewhere: Collection[str]) -> None:
        self._context, self._publisher, self._built_elsewhere = context, publisher, built_elsewhere

    def applied_to(self, chosen: Mapping[JobId, Inputs]) -> dict[JobId, Inputs]:
        """One cell's inputs on newer generations, if they are due and pass, and else as they are."""
        context, cell = self._context, next(iter(chosen)).cell
        try:
            renewed = self._renewed(chosen)
            if not renewed:
                return dict(chosen)
            context.observer.say(
                f"refresh: taking the downloads of {', '.join(j.image for j in renewed)} in {cell} anew"
            )
            why_not = self._try(context.attempts(renewed, "refresh"))
        except NightlyError as error:
            why_not = str(error)
        if why_not:
            logger.warning(f"the refresh of {cell} failed, so the old downloads stay in use: {why_not}")
            return dict(chosen)
        return {**chosen, **renewed}

    def _renewed(self, chosen: Mapping[JobId, Inputs]) -> dict[JobId, Inputs]:
        """The jobs that would get another image, each with its new inputs."""
        context = self._context
        if not self._moving(chosen, chosen):
            return {}  # as in most nights, which this spares the requests below
        free = [job_id for attempt in context.attempts(chosen) for job_id in self._free(attempt)]
        return self._moving(chosen, free)

    def _moving(self, chosen: Mapping[JobId, Inputs], free: Collection[JobId]) -> dict[JobId, Inputs]:
        moving = {}
        for job_id in free:
            inputs, lineage = chosen[job_id], self._context.plan.with_needs({job_id})
            newer = {job.name: self._target(job.id, chosen, free) for job in lineage}
            if any(one.suffix > inputs.generations[image].suffix for image, one in newer.items()):
                generations = {**inputs.generations, **{one.image: self._target(one, chosen, free) for one in chosen}}
                moving[job_id] = replace(inputs, generations=generations | newer)
        return moving

    def _target(self, job_id: JobId, chosen: Mapping[JobId, Inputs], free: Collection[JobId]) -> Generation:
        """The newest generation that has passed anywhere, or tonight's if that one is due."""
        context = self._context
        if job_id in chosen and job_id not in free:
            return chosen[job_id].generations[job_id.image]
        newest = context.newest_generation(job_id)
        pause = context.history.pauses.get(job_id.cell)
        since = max(newest.night, pause.last_withdrawn_refresh() if pause else "")
        is_due = (night_time(context.date) - night_time(since)).total_seconds() >= context.config.build.refresh
        is_ours = job_id in chosen and context.plan.jobs[job_id].key not in self._built_elsewhere
        return Generation.of_refresh(context.date) if is_due and is_ours else newest

    def _free(self, attempt: Attempt) -> list[JobId]:
        """The jobs that may get another image: none of theirs is withdrawn, has its dated tags, or is newer."""
        context = self._context
        preview = context.executor.preview(replace(attempt, built_elsewhere=self._built_elsewhere))
        free = []
        for job in attempt.jobs:
            good = context.history.newest(job.id)
            is_open = preview[job.id].status in ("build", "reuse") and not self._publisher.given_tags(job)
            if job.id in attempt.targets and is_open and not (good and good.time > context.plan.lock.time):
                free.append(job.id)
        return free

    def _try(self, attempts: list[Attempt]) -> str:
        """Says why the cell cannot move, or nothing if it can."""
        executor = self._context.executor
        executor.prepare(attempts)
        outcomes = list(map(executor.submit, attempts))
        results = [result for outcome in outcomes for result in stop.result(outcome).values()]
        stop.check()
        why_not = next(filter(None, map(self._objection, results)), "")
        changes = list(dict.fromkeys(change for result in results if why_not for change in self._changes(result)))
        if len(changes) > _MOST_PACKAGES:
            changes[_MOST_PACKAGES:] = [f"and {len(changes) - _MOST_PACKAGES} more"]
        return f"{why_not}; packages that differ: {', '.join(changes)}" if changes else why_not

    def _objection(self, result: Result) -> str:
        if not result.good:
            return f"{result.image} {result.status}: {result.reason}"
        good = self._context.history.newest(result.job_id)
        passed = [(one.name, one.platform) for one in (good.result.outcomes if good else ()) if one.status == "passed"]
        for skipped in result.untested:
            if (skipped.name, skipped.platform) in passed:
                return f"{skipped.name} of {result.image} passed before, and cannot run now: {skipped.reason}"
        return ""

    def _changes(self, result: Result) -> list[str]:
        context = self._context
        good = context.history.current(result.job_id)
        if result.digest and good:
            with contextlib.suppress(NightlyError):  # the old image may be gone
                return list(
                    map(str, changed_packages(context.store, result.image, good.digest, result.digest, context.state))
                )
        return []
