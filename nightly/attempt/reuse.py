"""Decides for each job whether its image exists already or has to be built, and why. It changes nothing."""

from collections.abc import Iterable, Sequence

from nightly.attempt.model import Attempt, Outcome
from nightly.plan.changes import differences
from nightly.plan.model import Build, Job
from nightly.records.history import History
from nightly.records.kinds import BISECT_SCOPE
from nightly.records.record import Failure, Result
from nightly.records.store import Store
from nightly.support.errors import TagTaken

_NO_OBSTACLE = ("built", "reused", "build", "reuse", "paused")


class Reuse:
    """Looks at one scope's images."""

    def __init__(self, store: Store, history: History, preferred: Iterable[Result]) -> None:
        """Two machines can make one build at once, so the images of `preferred` results come before an own tag."""
        self._store, self._history = store, history
        self._preferred = {one.own_tag: one.digest for result in preferred for one in result.lineage().values()}

    def preview(self, attempt: Attempt) -> Outcome:
        """Decides for all jobs, as far as that can be done before anything is built."""
        results: Outcome = {}
        for job in attempt.jobs:
            results[job.id] = attempt.blank(job)
            self.decide(attempt, job, [results[need] for need in job.needs], results[job.id])
        return results

    def decide(self, attempt: Attempt, job: Job, needs: Sequence[Result], result: Result) -> None:
        """Gives the result the status `build` or `reuse`, or else the one that it ends with."""
        result.paused = self._history.paused_at(job.cell.name)
        lacking = [need.image for need in needs if need.status not in _NO_OBSTACLE]
        if lacking and not job.error:
            result.end("blocked", f"needs {', '.join(lacking)}, which did not pass")
        elif not job.build:
            result.end("failed", job.error, Failure(cause="input"))
        elif any(need.status == "paused" for need in needs):
            result.end_withdrawn()
        else:
            self._look_up(job.build, needs, result)
            self._judge(attempt, job, job.build, result)

    def _look_up(self, build: Build, needs: Sequence[Result], result: Result) -> None:
        parents = {need.image: need.digest for need in needs if need.digest}
        if len(parents) < len(needs):
            return  # one is yet to be built
        for need in needs:
            result.parents = result.parents | need.lineage()
        result.own_tag = build.own_tag(parents) + result.generation.suffix
        for name in filter(None, [self._preferred.get(result.own_tag), *self._store.own_tags(result.own_tag)]):
            result.digest = result.digest or self._store.images.digest(build.name, name)

    def _judge(self, attempt: Attempt, job: Job, build: Build, result: Result) -> None:
        result.revived = self._history.has_mark(result.commits_mark) and self._may_revive(attempt, result)
        if self._store.scope != BISECT_SCOPE and self._history.is_withdrawn(result):  # a bisection has to try those
            result.end_withdrawn()
            return
        if job.id in attempt.targets and build.key in attempt.built_elsewhere and not result.digest:
            result.end("blocked", "several cells share this image, and `--shared only` has not built it")
            return
        try:
            if recipient := attempt.recipient_of(job):
                recipient.admit(job, result)
        except TagTaken as error:
            result.end("failed", str(error), Failure(cause="other"))
            return
        if result.digest:
            result.end("reuse", "already built")
        else:
            result.end("build", self._reason_to_build(build, result))

    def _may_revive(self, attempt: Attempt, result: Result) -> bool:
        """Withdrawn commits come back only by --force or by a rollback to them, and last while the job has them."""
        good = self._history.newest(result.job_id)
        has_them = good and good.result.commits_mark == result.commits_mark
        # An old image that only stands in for a failed one may have them too, and nobody has chosen that.
        if good and has_them and (good.result.revived or self._history.is_restored(good.result)):
            return True
        # A job may take up the layers of an earlier night's force, but that force did not ask for tonight's commits.
        return result.refreshed == attempt.inputs.lock.date and self._is_newly_forced(result)

    def _is_newly_forced(self, result: Result) -> bool:
        good = self._history.newest(result.job_id)
        return result.generation.is_forced and not (good and good.result.cache_bust == result.cache_bust)

    def _reason_to_build(self, build: Build, result: Result) -> str:
        if self._is_newly_forced(result):
            return "forced"
        good = self._history.current(result.job_id)
        if not good:
            return "no earlier good image"
        if good.result.cache_bust != result.cache_bust:
            return "its downloads were taken anew"
        if changes := differences(good.result.inputs, build.inputs):
            return "; ".join(changes)
        return f"{', '.join(build.image.needs)} was built anew" if build.image.needs else "the earlier image is gone"
