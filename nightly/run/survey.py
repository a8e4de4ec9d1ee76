"""Looks at what exists already, and so says what a night has to build and why. Changes nothing."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from nightly.plan.model import Build, Job
from nightly.plan.reasons import differences
from nightly.run.context import Run
from nightly.store.record import LastGood, Place, Result
from nightly.support import stop
from nightly.support.once import Once

BUILD_LABEL = "nightly.build"


@dataclass(frozen=True)
class Found:
    digest: str | None  # to reuse
    taken: tuple[str, ...]  # dated tags that name another image


def refusal(taken: tuple[str, ...]) -> str:
    return (
        f"{taken[0]} already names another image; put ${{{{ date }}}} in the tag or choose another --date, or --force"
    )


def blank_result(job: Job) -> Result:
    result = Result(cell=job.cell.name, image=job.name, variant=job.cell.variant, reason="the run did not get this far")
    if job.build:
        result.key, result.inputs = job.build.key, job.build.inputs
    return result


class Survey:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._digests: Once[str | None] = Once()
        self._history: Once[LastGood | None] = Once()
        self.refused: set[Place] = set()

    def last_good(self, place: Place) -> LastGood | None:
        """As it stood before this run."""
        return self._history(place, lambda: self._run.store.records.last_good(place))

    def _digest(self, image: str, tag: str) -> str | None:
        return self._digests((image, tag), lambda: self._run.store.images.digest(image, tag))

    def find(self, job: Job, build: Build, parents: Mapping[str, str] | None) -> Found:
        """`parents` is None while one of them is yet to be built."""
        store, force = self._run.store, self._run.options.force
        own_tag = None if parents is None or build.key in force else build.own_tag(parents)
        candidates = (self._digest(job.name, tag) for tag in store.own_tags(own_tag)) if own_tag else ()
        digest = next(filter(None, candidates), None)
        if not store.registry or store.scope:  # only a real night's tags in a registry are for good
            return Found(digest, ())
        dated = {tag: found for tag in job.tags if (found := self._digest(job.name, tag))}
        # The same key can have been built again since. What this night published then stays.
        for other in set(dated.values()) - {digest} if own_tag else ():
            if store.registry.labels(job.name, other).get(BUILD_LABEL) == own_tag:
                digest = other
        taken = (f"{store.images.name(job.name)}:{tag}" for tag, found in dated.items() if found != digest)
        return Found(digest, () if force else tuple(taken))

    def reason_to_build(self, job: Job, build: Build) -> str:
        if build.key in self._run.options.force:
            return "forced"
        if not (good := self.last_good(job.place)):
            return "no earlier good image"
        if changes := differences(good.result.inputs, build.inputs):
            return "; ".join(changes)
        return f"{', '.join(build.image.needs)} was built anew" if job.needs else "the earlier image is gone"

    def preview(self) -> dict[Place, Result]:
        results: dict[Place, Result] = {}
        depths: dict[Place, int] = {}
        for job in self._run.jobs:
            depths[job.place] = 1 + max((depths[need] for need in job.needs), default=0)
        self._run.store.records.dates()  # one listing, before the threads each ask for it
        for _, wave in itertools.groupby(
            sorted(self._run.jobs, key=lambda job: depths[job.place]), lambda job: depths[job.place]
        ):
            results |= {r.place: r for r in stop.in_parallel(functools.partial(self._preview, earlier=results), wave)}
        ordered = {job.place: results[job.place] for job in self._run.jobs}
        first: dict[str | None, Result] = {}
        for result in ordered.values():
            if result.status == "build" and first.setdefault(result.key, result) is not result:
                result.status, result.reason = "reuse", f"shares the build of {first[result.key].cell}"
        return ordered

    def _preview(self, job: Job, earlier: Mapping[Place, Result]) -> Result:
        result, store = blank_result(job), self._run.store
        self.last_good(job.place)
        needs = [earlier[need] for need in job.needs]
        failed = [need.image for need in needs if need.status == "failed"]
        if failed or not job.build:
            result.status, result.reason = "failed", job.error or f"needs {', '.join(failed)}, which cannot be built"
            return result
        parents = {need.image: need.digest for need in needs if need.digest}
        found = self.find(job, job.build, parents if len(parents) == len(needs) else None)
        result.tags = [f"{store.images.name(job.name)}:{store.public_tag(tag)}" for tag in job.tags + job.moving_tags]
        if found.taken:
            self.refused.add(job.place)
            result.status, result.reason, result.tags = "failed", refusal(found.taken), []
        elif found.digest:
            result.status, result.reason, result.digest = "reuse", "already built", found.digest
        else:
            result.status, result.reason = "build", self.reason_to_build(job, job.build)
        return result
