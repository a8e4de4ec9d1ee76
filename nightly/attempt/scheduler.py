"""Says which job should get a builder first: the one with the longest way to go."""

import graphlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from statistics import mean
from typing import TypeVar

from nightly.config.model import Variant
from nightly.plan.model import Job
from nightly.records.record import JobId

N = TypeVar("N", bound=Hashable)
Node = JobId | str  # a job, or a variant, which waits for all of its jobs


def longest_paths(needs: Mapping[N, Collection[N]], seconds: Mapping[N, float]) -> dict[N, float]:
    """For each node, its own time plus that of the longest chain that waits for it."""
    lengths: dict[N, float] = {}
    after: dict[N, float] = {}
    for node in reversed(list(graphlib.TopologicalSorter(needs).static_order())):
        lengths[node] = seconds.get(node, 0) + after.get(node, 0)
        for need in needs.get(node, ()):
            after[need] = max(after.get(need, 0), lengths[node])
    return lengths


def variants_before(job: Job, variants: Mapping[str, Variant]) -> Sequence[str]:
    """The variants whose jobs must all pass before this one starts."""
    return variants[job.cell.variant].after if variants else ()


def priorities(
    jobs: Sequence[Job], variants: Mapping[str, Variant], seconds: Mapping[JobId, float | None]
) -> dict[Node, float]:
    """Takes how long each job's build took last, or None if it has never run."""
    waits_for: dict[Node, list[Node]] = {}
    for job in jobs:
        waits_for[job.id] = [*job.needs, *variants_before(job, variants)]
        waits_for.setdefault(job.cell.variant, []).append(job.id)
    usual = mean(list(filter(None, seconds.values())) or [1])
    expected: dict[Node, float] = {job_id: usual if time is None else time for job_id, time in seconds.items()}
    return longest_paths(waits_for, expected)
