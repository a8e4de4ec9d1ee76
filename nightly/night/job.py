"""One job, which is one image of one cell, from start to end: build, check, publish, clean up."""

import contextlib
import functools
import traceback
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

from nightly.build.model import BuildOrder, BuildOutcome, BuiltImage
from nightly.build.shards import is_worth_sharding
from nightly.check.model import CheckOrder
from nightly.night.choosing import Work
from nightly.night.engine import Engine
from nightly.night.journal import Journal
from nightly.night.request import Observer, Options
from nightly.night.reuse import WITHDRAWN, Decision, Reuse
from nightly.night.scheduler import ReadyJob
from nightly.plan.model import Build, Job
from nightly.publish.reconcile import Publisher
from nightly.records.kinds import Forced
from nightly.records.record import REPRODUCIBLE, CacheCounts, CheckResult, Failure
from nightly.records.store import Logs, Store
from nightly.support import retry, stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError, logger
from nightly.support.files import append_to_log
from nightly.support.secrets import redact
from nightly.support.stop import Once

_CONTAINERS_END = 3.0  # seconds after a signal


@dataclass(frozen=True)
class SharedBuild:
    """A build, as all the jobs with its key see it."""

    first: Job  # the one that asked first
    log: Path
    outcome: BuildOutcome
    stored_log: Future[str | None]


@dataclass(frozen=True)
class Run:
    """What the jobs of one run work with."""

    work: Work
    options: Options
    store: Store
    engine: Engine
    reuse: Reuse
    publisher: Publisher
    logs: Logs
    journal: Journal
    observer: Observer
    builds: Once[SharedBuild] = field(default_factory=lambda: Once(keep_errors=True))
    shards: Once[None] = field(default_factory=lambda: Once(keep_errors=True))
    rebuilds: Once[CheckResult] = field(default_factory=lambda: Once(keep_errors=True))


class JobRun:
    """One job under way. Its result changes here and nowhere else."""

    def __init__(self, run: Run, ready: ReadyJob) -> None:
        self._run, self._ready, self._job = run, ready, ready.job
        self._result = ready.job.blank_result()
        self._order: BuildOrder | None = None
        self._built: SharedBuild | None = None
        self._retry_budget = retry.RetryBudget(0)
        self._verdicts: list[Future[list[CheckResult]]] = []

    def run(self) -> None:
        """Does the job. Those that need its image start before the cleaning up."""
        result = self._result
        with retry.quick_tries() as self._retry_budget:
            try:
                stop.check()
                self._build_check_and_publish()
            except stop.Interrupted:
                result.end("cancelled", "the run was interrupted")
            except Exception as error:  # even a bug must cost only this image
                result.end("failed", self._explain(error), Failure(cause="other"))
            result.reason = redact(result.reason)
            result.finished = None if result.status == "cancelled" else now()
            # Other threads get copies, since the cleaning up goes on changing the result.
            self._run.journal.update(result.model_copy())
            self._ready.verdict.set_result(result.model_copy())
            self._clean_up()
        self._run.journal.update(result)
        self._run.observer.finished(result)

    def _build_check_and_publish(self) -> None:
        job, ready, result = self._job, self._ready, self._result
        lacking = [need.image for need in ready.needs if not need.ended_well]
        result.paused = self._run.reuse.paused_at(job.cell.name)
        if ready.failed_variants:
            result.end("blocked", f"comes after the variant {ready.failed_variants[0]}, which did not pass")
        elif lacking and not job.error:
            result.end("blocked", f"needs {', '.join(lacking)}, which did not pass")
        elif not job.build:
            result.end("failed", job.error, Failure(cause="input"))
        elif any(need.status == "paused" for need in ready.needs):
            self._end_withdrawn()
        else:
            self._order = order = self._build_order(job.build)
            decision = self._reuse_or_build(job.build, order)
            if result.digest and result.good:
                self._describe_image(result.digest)
                self._check(result.digest)
                self._publish(order, result.digest, decision)

    def _reuse_or_build(self, build: Build, order: BuildOrder) -> Decision:
        self._result.own_tag, self._result.cache_bust = order.own_tag, order.cache_bust
        parents = {name: image.digest for name, image in order.parents.items()}
        decision = self._run.reuse.decide(self._job, build, parents)
        if decision.refused:
            raise NightlyError(decision.reason)
        self._result.digest = decision.digest
        self._result.refreshed = self._run.reuse.last_refreshed(self._job)
        refreshed = self._run.work.refreshed.get(self._job.id)
        if decision.withdrawn:
            self._end_withdrawn()
        elif refreshed and refreshed.digest == decision.digest:
            self._result.take_build_of(refreshed)
            self._result.end(refreshed.status, "its downloads were taken anew")
        elif decision.digest:
            self._result.end("reused", decision.reason)
        elif self._run.work.shard and self._job.id in self._run.work.only_sharded:
            self._build_shard(order, *self._run.work.shard)
        elif build.key in self._run.work.left_to_others:
            self._result.end("blocked", "several cells share this image, and `--shared only` has not built it")
        else:
            self._build(order, decision.reason)
        return decision

    def _end_withdrawn(self) -> None:
        """In a pause, having nothing but the withdrawn image is as expected."""
        pause = self._run.store.records.pause_now(self._job.cell.name)
        self._result.paused = pause.night if pause else self._result.paused
        self._result.end("paused" if self._result.paused else "rejected", WITHDRAWN)

    def _build_order(self, build: Build) -> BuildOrder:
        run, forced = self._run, build.key in self._run.work.forced
        parents = {need.image: BuiltImage(need.digest or "", need.own_tag or "") for need in self._ready.needs}
        tag = run.store.own_tags(build.own_tag({name: image.digest for name, image in parents.items()}))[0]
        good, forced_before = run.reuse.last_good(self._job.id), run.reuse.last_forced(build)
        cache_bust = forced_before.cache_bust if forced_before else ""
        if forced:
            cache_bust = run.logs.run_id
            tag += f"_forced-{run.logs.run_id}"  # the good build keeps its key until this one has passed
            # Without a label, equal files would give the digest of before, which a rollback may have withdrawn.
            build = replace(build, labels={**build.labels, "nightly.forced": run.logs.run_id})
        return BuildOrder(
            build=build,
            parents=parents,
            tag=tag,
            log=run.logs.path(self._job.id, "log"),
            on_step=functools.partial(run.observer.step, self._job.id),
            on_wait=functools.partial(run.observer.step, self._job.id, waiting=True),
            priority=self._ready.priority,
            last_spans=good.spans if good else (),
            cache_bust=cache_bust,
            is_worth_sharding=lambda: is_worth_sharding(build.inputs, run.reuse.earlier_builds(build)),
            on_shard=run.journal.add_shard,
        )

    def _build_shard(self, order: BuildOrder, index: int, count: int) -> None:
        if order.is_worth_sharding():
            self._run.shards(order.own_tag, lambda: self._run.engine.builds.build_shard(order, index, count))
            self._result.end("build", f"shard {index} of {count} has ended")
        else:
            self._result.end("build", "its last builds compiled too little for shards to pay")

    def _build(self, order: BuildOrder, reason: str) -> None:
        run = self._run

        def build_first() -> SharedBuild:
            outcome = run.engine.builds.build(order)
            return SharedBuild(self._job, order.log, outcome, stop.spawn(lambda: run.logs.upload(order.log)))

        result = self._result
        result.log = str(order.log)  # an interrupt may end the wait below
        self._built = built = run.builds(order.own_tag, build_first)
        result.digest = built.outcome.digest
        result.log = str(built.log)
        seconds = sum(span.seconds for span in built.outcome.spans)
        if built.first is self._job:
            result.spans = built.outcome.spans
            result.steps = built.outcome.steps
            result.seconds = round(seconds, 2)
            result.end("built", reason)
        else:
            result.end("reused", f"shares the build of {built.first.cell.name}")
        if built.outcome.failure:
            result.end("failed", built.outcome.error, built.outcome.failure)
        else:
            self._retry_budget.seconds = retry.worth_waiting(seconds)

    def _describe_image(self, digest: str) -> None:
        images, name = self._run.store.images, self._job.name
        self._result.reference = images.reference(name, digest)
        self._result.size = images.size(name, digest)
        good = self._run.reuse.last_good(self._job.id)
        had: Collection[str] = ()
        if good and good.result.digest:
            with contextlib.suppress(NightlyError):  # it may be gone
                had = images.layers(name, good.result.digest)
        if layers := images.layers(name, digest):
            self._result.pull = sum(size for layer, size in layers.items() if layer not in had)

    def _check(self, digest: str) -> None:
        run, job = self._run, self._job
        on_step = functools.partial(run.observer.step, job.id)
        good = run.reuse.last_good(job.id)
        order = CheckOrder(job, digest, self._baseline, on_step, good.result.digest if good else None)
        self._verdicts = run.engine.checks.start(order)
        self._await_verdicts(optional_too=False)
        reasons = []
        for outcome in self._result.outcomes:
            if outcome.rejects:
                where = f" on {outcome.platform}" if outcome.platform else ""
                reasons.append(f"{outcome.name} {outcome.status}{where}: {outcome.reason}")
        if reasons:
            self._result.end("rejected", "; ".join(reasons))

    def _baseline(self, benchmark: str) -> str | None:
        """What a benchmark is compared with: the last good image, or else what that one has yet to be as fast as."""
        run, job = self._run, self._job
        good = run.reuse.last_good(job.id)
        if run.options.against or run.options.rebaseline or not good:
            return run.work.plan.baseline(run.options.against, job.cell)
        own_images = run.store.images.reference(job.name, "sha256:")  # and not one that --against named
        # The note of a last good image is older than its optional benchmarks.
        night = run.store.records.find_night(good.date)
        recorded = night.find(job.id) if night else None
        for outcome in (recorded or good.result).benchmarks:
            lags = outcome.name == benchmark and outcome.status != "passed"
            if lags and outcome.baseline and outcome.baseline.startswith(own_images):
                return outcome.baseline
        return good.result.reference

    def _await_verdicts(self, *, optional_too: bool) -> None:
        checks: list[CheckResult] = []
        benchmarks: list[CheckResult] = []
        for check, verdict in zip(self._job.checks, self._verdicts, strict=True):
            if check.spec.required or optional_too:
                (benchmarks if check.is_benchmark else checks).extend(stop.result(verdict))
        self._result.checks, self._result.benchmarks = checks, benchmarks

    def _publish(self, order: BuildOrder, digest: str, decision: Decision) -> None:
        run, result = self._run, self._result
        built_from = [digest, *(parent.digest for parent in order.parents.values())]
        if result.good and any(map(run.store.records.is_withdrawn_now, built_from)):
            self._end_withdrawn()
        if not result.good:
            return
        if result.key in run.work.forced and not run.work.defers_adoption:
            forced = Forced(cache_bust=order.cache_bust, date=run.work.plan.lock.date, digest=digest, written=now())
            run.publisher.adopt_forced(self._job, order.own_tag, forced)
        if self._job.id not in run.work.supporting:
            run.publisher.publish(self._job, result, digest, replace=decision.replaces_tags)

    def _clean_up(self) -> None:
        """Waits for what no tag depends on: mirrors, optional checks, the log, the caches, and a second build."""
        try:
            if self._result.good and self._result.tags:
                self._run.publisher.mirror(self._result)
            if self._verdicts and self._result.status != "cancelled":
                self._await_verdicts(optional_too=True)
            if self._built:
                self._result.stored_log = stop.result(self._built.stored_log)
            if self._built and self._built.first is self._job:
                self._await_caches(self._built.outcome)
            if self._run.options.check_reproducible and self._order and self._result.digest:
                self._compare_with_rebuild(self._order, self._result.digest)
        except Exception as error:
            where = f"{self._job.name} in {self._job.cell.name}"
            logger.warning(f"{where} lacks its optional checks or caches: {self._explain(error)}")
        # Each check removes its own container, so none may be left running.
        with contextlib.suppress(stop.Interrupted):
            stop.all_done(self._verdicts)
        with stop.shielded():
            stop.all_done(self._verdicts, _CONTAINERS_END)

    def _await_caches(self, outcome: BuildOutcome) -> None:
        counts = [count for save in outcome.cache_saves for count in stop.result(save)]
        if counts:
            self._result.cache = CacheCounts(hits=sum(c.hits for c in counts), misses=sum(c.misses for c in counts))

    def _compare_with_rebuild(self, order: BuildOrder, digest: str) -> None:
        def compare() -> CheckResult:
            order.on_step("building a second time")
            log = self._run.logs.path(self._job.id, f"{REPRODUCIBLE}.log")
            return self._run.engine.builds.compare_with_rebuild(replace(order, log=log), digest)

        self._result.checks = [*self._result.checks, self._run.rebuilds(digest, compare)]

    def _explain(self, error: Exception) -> str:
        if isinstance(error, NightlyError | OSError | stop.Interrupted):
            return str(error) or "interrupted"
        log = self._run.logs.path(self._job.id, "bug.log")
        append_to_log(log, redact("".join(traceback.format_exception(error))))
        return f"a bug in nightly ({type(error).__name__}: {error}); please report it with {log}"
