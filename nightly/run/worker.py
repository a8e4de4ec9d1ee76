"""One image of one cell, from start to end: reuse or build, check, tag."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from nightly.engine.buildx import BuildFailed
from nightly.plan.model import Build, Job
from nightly.run.checks import Checker
from nightly.run.compiler import Compiled, Compiler, Parents, own_tag
from nightly.run.context import Run
from nightly.run.journal import Journal
from nightly.run.promote import Promoter
from nightly.run.reproducible import differing_files
from nightly.run.survey import Survey, blank_result, refusal
from nightly.store.record import LANE_PREFIX, CacheCounts, CheckResult, Failure, Result
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.once import Once

REPRODUCIBLE = "reproducible"


@dataclass
class Worker:
    run: Run
    survey: Survey
    journal: Journal
    checker: Checker
    compiler: Callable[[], Compiler]
    left_to_others: set[str]  # keys that this run must not build

    def __post_init__(self) -> None:
        self._promoter = Promoter(self.run)
        self._comparisons: Once[CheckResult] = Once()

    def work(self, job: Job, priority: float, release: Callable[[], None]) -> None:
        """Calls `release` once the verdict stands. Optional checks and cache uploads go on after that."""
        result = blank_result(job)
        leftovers: list[Callable[[], None]] = []
        try:
            self._decide(job, result, priority, leftovers)
        except stop.Interrupted:
            result.status, result.reason = "cancelled", "the run was interrupted"
        except (NightlyError, OSError) as error:
            result.status, result.reason, result.failure = "failed", str(error), Failure(cause="other")
        finished = result.status != "cancelled"
        self.journal.update(result, finished)
        release()
        try:
            for leftover in leftovers:
                leftover()
        except (stop.Interrupted, NightlyError) as error:
            self.run.warn(
                f"{job.name} in {job.cell.name} lacks its optional checks or caches: {error or 'interrupted'}"
            )
        self.journal.update(result, finished)
        self.run.observer.finished(result)

    def _decide(self, job: Job, result: Result, priority: float, leftovers: list[Callable[[], None]]) -> None:
        stop.check()
        needs = [self.journal.results[need] for need in job.needs]
        if not job.error and (lacking := [need.image for need in needs if not need.good]):
            result.status, result.reason = "blocked", f"needs {', '.join(lacking)}, which did not pass"
            return
        if not (build := job.build):
            result.status, result.reason, result.failure = "failed", job.error, Failure(cause="input")
            return
        parents = {need.image: (need.digest or "", need.own_tag or "") for need in needs}
        result.own_tag = own_tag(build, parents)
        found = self.survey.find(job, build, {name: digest for name, (digest, _) in parents.items()})
        if found.taken:
            raise NightlyError(refusal(found.taken))
        result.status, result.reason, result.digest = "reused", "already built", found.digest
        if not found.digest:
            self._compile(job, build, parents, result, priority, leftovers)
        if not (digest := result.digest):
            return
        images = self.run.store.images
        result.reference, result.size = images.reference(job.name, digest), images.size(job.name, digest)
        self._check(job, result, digest, leftovers)
        if self.run.options.check_reproducible:
            leftovers.append(lambda: result.checks.append(self._reproduce(job, build, parents, result)))
        if result.good:
            self._promoter.promote(job, result, digest)

    def _compile(
        self,
        job: Job,
        build: Build,
        parents: Parents,
        result: Result,
        priority: float,
        leftovers: list[Callable[[], None]],
    ) -> None:
        if build.key in self.left_to_others:
            result.status, result.reason = (
                "blocked",
                "several cells share this image, and `--shared only` has not built it",
            )
            return
        good = self.survey.last_good(job.place)
        warm = {span.lane.removeprefix(LANE_PREFIX) for span in (good.spans if good else ())}
        result.log = str(self.run.file(job.place, "log"))
        compiled = self.compiler().compile(job, build, parents, priority, warm)
        result.digest, result.failure, result.log = compiled.digest, compiled.failure, str(compiled.log)
        if compiled.job is job:
            result.status, result.reason = "built", self.survey.reason_to_build(job, build)
            result.spans, result.seconds = compiled.spans, round(sum(span.seconds for span in compiled.spans), 2)
        else:
            result.reason = f"shares the build of {compiled.job.cell.name}"
        if compiled.failure:
            result.status, result.reason = "failed", compiled.error
        leftovers.append(lambda: _collect(compiled, job, result))

    def _check(self, job: Job, result: Result, digest: str, leftovers: list[Callable[[], None]]) -> None:
        good = self.survey.last_good(job.place)
        baseline = self.run.plan.baseline(self.run.options.against, job.cell) or (
            good.result.reference if good else None
        )
        verdicts = list(zip(job.probes, self.checker.start(job, digest, baseline), strict=True))

        def gather(required_only: bool) -> None:
            def ended(benchmarks: bool) -> list[Future[CheckResult]]:
                return [
                    f for p, f in verdicts if p.is_benchmark == benchmarks and (p.spec.required or not required_only)
                ]

            result.checks, result.benchmarks = ([stop.result(f) for f in ended(kind)] for kind in (False, True))

        gather(required_only=True)
        leftovers.insert(0, lambda: gather(required_only=False))
        if rejecting := [outcome for outcome in result.outcomes if outcome.rejects]:
            result.status = "rejected"
            result.reason = "; ".join(f"{outcome.name} {outcome.status}: {outcome.reason}" for outcome in rejecting)

    def _reproduce(self, job: Job, build: Build, parents: Parents, result: Result) -> CheckResult:
        def compare() -> CheckResult:
            self.run.observer.step(job.place, "building a second time")
            log = self.run.file(job.place, f"{REPRODUCIBLE}.log")
            outcome = CheckResult(name=REPRODUCIBLE, status="failed", required=False, log=str(log))
            itself = {job.name: (result.digest or "", result.own_tag or "")}
            try:
                with self.run.state.scratch() as folder:
                    files = differing_files(*self.compiler().export_afresh(build, parents, itself, folder, log))
            except (BuildFailed, NightlyError, OSError) as error:
                outcome.reason = f"the second build failed: {error}"
                return outcome
            with log.open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(f"differs: {name}\n" for name in files)
            outcome.status, outcome.reason = ("failed", f"files that differ: {len(files)}") if files else ("passed", "")
            outcome.excerpt = "\n".join(files[:100]).encode(errors="replace").decode()
            return outcome

        return self._comparisons(result.digest, compare)


def _collect(compiled: Compiled, job: Job, result: Result) -> None:
    result.stored_log = stop.result(compiled.stored_log) if compiled.stored_log else None
    if compiled.job is job and (counts := [count for save in compiled.saves for count in stop.result(save)]):
        result.cache = CacheCounts(hits=sum(c.hits for c in counts), misses=sum(c.misses for c in counts))
