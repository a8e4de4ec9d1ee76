"""Starts each job the moment that all it waits for has a verdict, those with the longest way to go first."""

import functools
import graphlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from statistics import mean
from typing import TypeVar

from nightly.config.model import Variant
from nightly.plan.model import Job
from nightly.records.record import JobId, Result
from nightly.support import stop

N = TypeVar("N", bound=Hashable)
Node = JobId | str  # a job, or a variant, which waits for all of its jobs

_WIND_DOWN = 3.5  # seconds for builds and containers to end after a signal


@dataclass(frozen=True)
class ReadyJob:
    """A job that waits for nothing any more."""

    job: Job
    needs: list[Result]
    failed_variants: list[str]  # of those that it comes after
    priority: float
    verdict: Future[Result]  # set it to let the jobs that wait for this one start


def longest_paths(needs: Mapping[N, Collection[N]], seconds: Mapping[N, float]) -> dict[N, float]:
    """For each node, its own time plus that of the longest chain that waits for it."""
    lengths: dict[N, float] = {}
    after: dict[N, float] = {}
    for node in reversed(list(graphlib.TopologicalSorter(needs).static_order())):
        lengths[node] = seconds.get(node, 0) + after.get(node, 0)
        for need in needs.get(node, ()):
            after[need] = max(after.get(need, 0), lengths[node])
    return lengths


def schedule(
    jobs: Sequence[Job],
    variants: Mapping[str, Variant],
    seconds: Mapping[JobId, float | None],
    run: Callable[[ReadyJob], None],
) -> None:
    """Calls `run` for each job, in a thread of its own, and returns when all have ended or a signal has come."""
    by_id = {job.id: job for job in jobs}
    waits_for: dict[Node, list[Node]] = {name: [] for name in variants}
    for job in jobs:
        waits_for[job.id] = [*job.needs, *(variants[job.cell.variant].after if variants else ())]
        waits_for.setdefault(job.cell.variant, []).append(job.id)
    usual = mean([time for time in seconds.values() if time] or [1])  # for a build that has never run
    expected: dict[Node, float] = {job_id: usual if time is None else time for job_id, time in seconds.items()}
    priority = longest_paths(waits_for, expected)
    order = graphlib.TopologicalSorter(waits_for)
    order.prepare()
    verdicts: dict[Node, Result] = {}
    undecided: dict[Future[Result], JobId] = {}
    threads: list[Future[None]] = []

    def has_passed(variant: str) -> bool:
        return all(verdicts[job_id].ended_well for job_id in waits_for[variant])

    def start(job: Job) -> None:
        after = [node for node in waits_for[job.id] if isinstance(node, str)]
        failed = [name for name in after if not has_passed(name)]
        ready_job = ReadyJob(job, [verdicts[need] for need in job.needs], failed, priority[job.id], Future())
        undecided[ready_job.verdict] = job.id
        threads.append(stop.spawn(functools.partial(_run, run, ready_job)))

    try:
        while order.is_active():
            ready = sorted(order.get_ready(), key=lambda node: -priority[node])
            for node in ready:
                if isinstance(node, str):
                    order.done(node)
                else:
                    start(by_id[node])
            for verdict in () if ready else stop.first_done(list(undecided)):
                job_id = undecided.pop(verdict)
                verdicts[job_id] = verdict.result()
                order.done(job_id)
            stop.check()
        stop.all_done(threads)
        for thread in threads:
            thread.result()
    except stop.Interrupted:
        with stop.shielded():
            stop.all_done(threads, _WIND_DOWN)


def _run(run: Callable[[ReadyJob], None], ready_job: ReadyJob) -> None:
    try:
        run(ready_job)
    except BaseException as error:
        if not ready_job.verdict.done():
            ready_job.verdict.set_exception(error)  # or the scheduler would wait for ever
        raise
