"""Decides for each job whether its image exists already or has to be built, and why. It changes nothing."""

import functools
import graphlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from nightly.plan.model import BUILD_LABEL, Build, Job
from nightly.plan.reasons import differences
from nightly.publish.publisher import tag_is_taken
from nightly.store.record import JobId, LastGood, Result
from nightly.store.store import Store
from nightly.support import stop
from nightly.support.once import Memo


@dataclass(frozen=True)
class Decision:
    """What to do about one job: reuse `digest`, or else build, unless it is `refused`."""

    reason: str
    digest: str | None = None
    refused: bool = False  # a dated tag names another image
    replaces_tags: bool = False


@dataclass(frozen=True)
class Preview:
    """What a run would do. A result's status is `build`, `reuse` or `failed`."""

    results: dict[JobId, Result]
    refused: set[JobId]


class Reuse:
    """Looks at the store as it stood when the run began."""

    def __init__(self, store: Store, forced: Collection[str]) -> None:
        self._store, self._forced = store, forced
        self._digests: Memo[str | None] = Memo()
        self._last_good: Memo[LastGood | None] = Memo()

    def decide(self, job: Job, build: Build, parents: Mapping[str, str] | None) -> Decision:
        """Decides for one job, given the digests of the images that it needs, or None if one is yet to be built."""
        store = self._store
        own_tag = None if parents is None or build.key in self._forced else build.own_tag(parents)
        candidates = (self._digest(job.name, tag) for tag in store.own_tags(own_tag)) if own_tag else ()
        digest = next(filter(None, candidates), None)
        dated = {tag: found for tag in job.tags if store.guards_dated_tags and (found := self._digest(job.name, tag))}
        # The same key can have been built again since. What this night published then stays.
        for other in set(dated.values()) - {digest} if own_tag else ():
            if store.images.labels(job.name, other).get(BUILD_LABEL) == own_tag:
                digest = other
        taken = [tag for tag, found in dated.items() if found != digest]
        if taken and not self._forced:
            return Decision(tag_is_taken(store.public_reference(job.name, taken[0])), refused=True)
        reason = "already built" if digest else self._reason_to_build(job, build)
        return Decision(reason, digest, replaces_tags=bool(self._forced))

    def last_good(self, job_id: JobId) -> LastGood | None:
        """The job's last good result from before this run."""
        return self._last_good(job_id, lambda: self._store.records.last_good(job_id))

    def _digest(self, image: str, tag: str) -> str | None:
        return self._digests((image, tag), lambda: self._store.images.digest(image, tag))

    def _reason_to_build(self, job: Job, build: Build) -> str:
        if build.key in self._forced:
            return "forced"
        if not (good := self.last_good(job.id)):
            return "no earlier good image"
        if changes := differences(good.result.inputs, build.inputs):
            return "; ".join(changes)
        return f"{', '.join(build.image.needs)} was built anew" if job.needs else "the earlier image is gone"

    def preview(self, jobs: list[Job]) -> Preview:
        """Decides for all jobs at once, as far as that can be done before anything is built."""
        preview = Preview({job.id: job.blank_result() for job in jobs}, set())
        by_id = {job.id: job for job in jobs}
        order = graphlib.TopologicalSorter({job.id: job.needs for job in jobs})
        order.prepare()
        self._store.records.dates()  # one listing, before the threads each ask for it
        while ready := order.get_ready():
            results = stop.in_parallel(functools.partial(self._preview, preview), map(by_id.__getitem__, ready))
            preview.results.update(zip(ready, results, strict=True))
            order.done(*ready)
        first: dict[str | None, Result] = {}
        for job_id, result in preview.results.items():
            if result.status == "build" and first.setdefault(result.key, result) is not result:
                reason = f"shares the build of {first[result.key].cell}"
                preview.results[job_id] = result.updated(status="reuse", reason=reason)
        return preview

    def _preview(self, preview: Preview, job: Job) -> Result:
        result = preview.results[job.id]
        self.last_good(job.id)
        needs = [preview.results[need] for need in job.needs]
        failed = [need.image for need in needs if need.status == "failed"]
        if failed or not job.build:
            return result.updated(
                status="failed", reason=job.error or f"needs {', '.join(failed)}, which cannot be built"
            )
        parents = {need.image: need.digest for need in needs if need.digest}
        decision = self.decide(job, job.build, parents if len(parents) == len(needs) else None)
        if decision.refused:
            preview.refused.add(job.id)
            return result.updated(status="failed", reason=decision.reason)
        tags = [self._store.public_reference(job.name, tag) for tag in job.tags + job.moving_tags]
        status = "reuse" if decision.digest else "build"
        return result.updated(status=status, reason=decision.reason, digest=decision.digest, tags=tags)
