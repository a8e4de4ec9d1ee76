"""Decides for each job whether its image exists already or has to be built, and why. It changes nothing."""

import graphlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from nightly.night.choosing import Work
from nightly.plan.model import BUILD_LABEL, Build, Job, differences
from nightly.publish.reconcile import tag_is_taken
from nightly.records.kinds import BISECT_SCOPE, Forced, Pause
from nightly.records.record import JobId, LastGood, Record, Result
from nightly.records.records import RECENT_NIGHTS
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.stop import Once

WITHDRAWN = "a rollback withdrew this image; a new commit, or --force, builds another"


@dataclass(frozen=True)
class Decision:
    """What to do about one job: reuse `digest`, or else build, unless it is `refused`."""

    reason: str
    digest: str | None = None
    refused: bool = False  # a dated tag names another image
    replaces_tags: bool = False
    withdrawn: bool = False


@dataclass(frozen=True)
class Preview:
    """What a run would do. A result's status is `build`, `reuse`, `paused` or `failed`."""

    results: dict[JobId, Result]
    refused: set[JobId]


class Reuse:
    """Looks at the store for one run."""

    def __init__(self, store: Store, work: Work) -> None:
        self._store, self._work = store, work
        self._digests: Once[str | None] = Once()
        self._last_good: Once[LastGood | None] = Once()
        self._forced_before: Once[Forced | None] = Once()
        self._nights: Once[list[Record]] = Once()
        self._pauses: Once[dict[str, Pause]] = Once()
        self._jobs_by_key: dict[str, list[JobId]] = defaultdict(list)
        for job in work.plan.jobs.values():
            self._jobs_by_key[job.build.key if job.build else ""].append(job.id)

    def decide(self, job: Job, build: Build, parents: Mapping[str, str] | None) -> Decision:
        """Decides for one job, given the digests of the images that it needs, or None if one is yet to be built."""
        if build.key in self._work.forced:
            return Decision("forced", replaces_tags=True)
        dated = self.dated_tags(job)
        digest = None if parents is None else self._existing(job, build, build.own_tag(parents), set(dated.values()))
        is_withdrawn = parents is not None and self._store.records.is_withdrawn(digest or build.own_tag(parents))
        if is_withdrawn and self._store.scope != BISECT_SCOPE:  # a bisection has to try withdrawn images too
            return Decision(WITHDRAWN, digest, withdrawn=True)
        taken = {tag: other for tag, other in dated.items() if other != digest}
        if taken and not self._follows_forced_parent(job, build, parents, set(taken.values())):
            return Decision(tag_is_taken(self._store.public_reference(job.name, min(taken))), refused=True)
        reason = "already built" if digest else self._reason_to_build(job, build)
        return Decision(reason, digest, replaces_tags=bool(taken))

    def dated_tags(self, job: Job) -> dict[str, str]:
        """What the job's dated tags name already."""
        dated = {}
        if self._store.guards_dated_tags and job.id not in self._work.supporting:
            for tag in job.tags:
                if found := self._digest(job.name, tag):
                    dated[tag] = found
        return dated

    def _existing(self, job: Job, build: Build, own_tag: str, dated: set[str]) -> str | None:
        """The image to reuse. The key may have been built again, and then what this night published comes first."""
        digest = None
        for tag in self._store.own_tags(own_tag):
            digest = digest or self._digest(job.name, tag)
        published = dated - {digest}
        date = self._work.plan.lock.date
        forced = None if job.tags else self.last_forced(build)
        if forced and forced.date > date:  # with no dated tag, only the record tells what the night had
            night = self._store.records.find_night(date)
            then = night.find(job.id) if night else None
            if then and then.good and then.digest and self._digest(job.name, then.digest):
                published = {then.digest}
        for other in sorted(published):
            if self._own_tag_of(job, other) == own_tag:
                return other
        return digest

    def _follows_forced_parent(self, job: Job, build: Build, parents: Mapping[str, str] | None, old: set[str]) -> bool:
        """Whether the old images stand on a parent that --force has replaced in this night."""
        ancestors = self._work.plan.with_needs(set(job.needs))
        if not any(self._is_forced_tonight(other.build) for other in ancestors if other.build):
            return False
        on_parents = parents and build.own_tag(parents).rpartition("-")[2]
        return all(self._own_tag_of(job, digest).rpartition("-")[2] != on_parents for digest in old)

    def _is_forced_tonight(self, build: Build) -> bool:
        if build.key in self._work.forced:
            return True
        forced = self.last_forced(build)
        return forced is not None and forced.date == self._work.plan.lock.date

    def last_forced(self, build: Build) -> Forced | None:
        """The newest forced build that passed in any cell that has this build."""

        def read() -> Forced | None:
            notes = filter(None, map(self._store.records.forced, self._jobs_by_key[build.key]))
            return max(notes, key=lambda note: note.written, default=None)

        return self._forced_before(build.key, read)

    def last_refreshed(self, job: Job) -> str:
        """The night in which the job's downloads were last taken anew. For a new or a forced job, that is tonight."""
        tonight, good = self._work.plan.lock.date, self.last_good(job.id)
        if not (job.build and good) or job.build.key in self._work.forced:
            return tonight
        forced = self.last_forced(job.build)
        return min(tonight, max(good.refreshed, forced.date if forced else ""))

    def earlier_builds(self, build: Build) -> list[tuple[Result, Record]]:
        """What the last real nights have built in this build's cells, newest first, each with its night."""
        found = []
        for night in reversed(self._nights((), lambda: self._store.records.scoped("").nights(RECENT_NIGHTS))):
            results = filter(None, map(night.find, self._jobs_by_key[build.key]))
            found += [(result, night) for result in results if result.digest and result.spans][:1]
        return found

    def paused_at(self, cell: str) -> str | None:
        """The night that a rollback had paused the cell at when this run began."""
        pause = self._pauses((), self._store.records.pauses).get(cell)
        return pause.night if pause else None

    def forget_images(self) -> None:
        """Forgets which images exist. Only what is seen after the run's record is stored is safe from a prune."""
        self._digests = Once()

    def last_good(self, job_id: JobId) -> LastGood | None:
        """The job's last good result from before this run."""
        return self._last_good(job_id, lambda: self._store.records.last_good(job_id))

    def _own_tag_of(self, job: Job, digest: str) -> str:
        return self._store.images.labels(job.name, digest).get(BUILD_LABEL, "")

    def _digest(self, image: str, tag: str) -> str | None:
        return self._digests((image, tag), lambda: self._store.images.digest(image, tag))

    def _reason_to_build(self, job: Job, build: Build) -> str:
        if not (good := self.last_good(job.id)):
            return "no earlier good image"
        if changes := differences(good.result.inputs, build.inputs):
            return "; ".join(changes)
        return f"{', '.join(build.image.needs)} was built anew" if job.needs else "the earlier image is gone"

    def preview(self) -> Preview:
        """Decides for all jobs at once, as far as that can be done before anything is built."""
        jobs = self._work.jobs
        preview = Preview({job.id: job.blank_result() for job in jobs}, set())
        by_id = {job.id: job for job in jobs}
        order = graphlib.TopologicalSorter({job.id: job.needs for job in jobs})
        order.prepare()
        while ready := order.get_ready():
            stop.in_parallel(lambda job_id: self._fill_in(preview, by_id[job_id]), ready)
            order.done(*ready)
        builders: dict[str | None, str] = {}  # the first cell that builds each key
        for result in preview.results.values():
            if result.status == "build" and builders.setdefault(result.key, result.cell) != result.cell:
                result.end("reuse", f"shares the build of {builders[result.key]}")
        return preview

    def _fill_in(self, preview: Preview, job: Job) -> None:
        result = preview.results[job.id]
        self.last_good(job.id)  # is read now, before this run can replace it
        needs = [preview.results[need] for need in job.needs]
        failed = [need.image for need in needs if need.status == "failed"]
        if failed or not job.build:
            result.end("failed", job.error or f"needs {', '.join(failed)}, which cannot be built")
            return
        result.paused, result.refreshed = self.paused_at(job.cell.name), self.last_refreshed(job)
        if any(need.status == "paused" for need in needs):
            result.end("paused", WITHDRAWN)
            return
        parents = {need.image: need.digest for need in needs if need.digest}
        decision = self.decide(job, job.build, parents if len(parents) == len(needs) else None)
        result.digest = decision.digest
        if decision.refused:
            preview.refused.add(job.id)
            result.end("failed", decision.reason)
        elif decision.withdrawn:
            result.end("paused" if result.paused else "failed", WITHDRAWN)
        else:
            tags = job.tags if result.paused else job.tags + job.moving_tags
            result.tags = [self._store.public_reference(job.name, tag) for tag in tags]
            result.end("reuse" if decision.digest else "build", decision.reason)
