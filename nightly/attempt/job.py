"""One job of an attempt, which is one image of one cell: build, check, and then wait for what no verdict needs."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

from nightly.attempt.engine import Engine
from nightly.attempt.model import Attempt, Observer, Options
from nightly.attempt.reuse import Reuse
from nightly.build.model import BuildOrder, BuildOutcome, BuiltImage
from nightly.build.shards import is_worth_sharding, warn_if_in_vain
from nightly.check.model import CheckOrder
from nightly.plan.model import Build, Job, Plan
from nightly.records.history import History
from nightly.records.queries import RECENT_NIGHTS
from nightly.records.record import REPRODUCIBLE, CacheCounts, CheckResult, Failure, JobId, Record, Result, Shard
from nightly.records.store import Logs
from nightly.support import retry, stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError, logger
from nightly.support.files import append_to_log
from nightly.support.secrets import redact
from nightly.support.stop import Once

_CONTAINERS_END = 3.0  # seconds after a signal


@dataclass(frozen=True)
class SharedBuild:
    """A build, as all the jobs and attempts with its own tag see it."""

    first: JobId  # the one that asked first
    reason: str
    log: Path
    outcome: BuildOutcome
    stored_log: Future[str | None]


@dataclass(frozen=True)
class Bench:
    """What all attempts in one scope work with."""

    plan: Plan
    history: History  # of the real nights
    options: Options
    observer: Observer
    logs: Logs
    engine: Engine
    reuse: Reuse
    on_shard: Callable[[Shard], None]
    started: set[str | None] = field(default_factory=set)  # the own tags in `builds`
    builds: Once[SharedBuild] = field(default_factory=lambda: Once(keep_errors=True))
    shards: Once[None] = field(default_factory=lambda: Once(keep_errors=True))
    rebuilds: Once[CheckResult] = field(default_factory=lambda: Once(keep_errors=True))
    nights: Once[Record | None] = field(default_factory=Once)

    def night(self, date: str) -> Record | None:
        """One of the real nights."""
        return self.nights(date, lambda: self.logs.store.records.scoped("").find_night(date))


class JobRun:
    """One job under way."""

    def __init__(self, bench: Bench, attempt: Attempt, job: Job, number: int, priority: float) -> None:
        """The attempt's number tells its logs and progress from those of the job's other attempts."""
        self._bench, self._attempt, self._job, self._priority = bench, attempt, job, priority
        self._store, self._good = bench.logs.store, bench.history.current(job.id)
        self.result = attempt.blank(job)
        purpose, self._prefix = self.result.purpose, f"{number}."
        self._shown_as = JobId(job.cell.name, f"{job.name} ({purpose} {number})" if purpose else job.name)
        self._on_step = functools.partial(bench.observer.step, self._shown_as)
        self._order: BuildOrder | None = None
        self._built: SharedBuild | None = None
        self._verdicts: list[Future[list[CheckResult]]] = []

    def reach_verdict(self, needs: Sequence[Future[Result]], budget: retry.RetryBudget) -> None:
        """Waits for the images that the job needs, builds and checks its own, and hands that over."""
        result, recipient = self.result, self._attempt.recipient_of(self._job)
        with self._ending_on_error():
            stop.check()
            self._bench.reuse.decide(self._attempt, self._job, list(map(stop.result, needs)), result)
            if self._job.build and result.status in ("build", "reuse"):
                self._reuse_or_build(self._job.build, budget)
            if result.digest and result.good:
                self._describe_image(result.digest)
                self._check(result.digest)
            result.finished = now()
            if recipient and result.good:
                recipient.publish(self._job, result)
        result.reason = redact(result.reason)
        result.finished = None if result.status == "cancelled" else now()
        if recipient:
            recipient.record(result)

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except stop.Interrupted:
            self.result.end("cancelled", "the run was interrupted")
        except Exception as error:  # even a bug must cost only this image
            self.result.end("failed", self._explain(error), Failure(cause="other"))

    def _reuse_or_build(self, build: Build, budget: retry.RetryBudget) -> None:
        result, shard = self.result, self._attempt.shard
        self._order = order = self._build_order(build)
        if result.digest and result.own_tag not in self._bench.started:
            result.end("reused", result.reason)
        elif shard and self._job.id in self._attempt.targets:
            self._build_shard(order, *shard)
        else:
            self._build(order, budget)

    def _build_order(self, build: Build) -> BuildOrder:
        result = self.result
        if result.generation.suffix:
            # Without a label, equal files would give the digest of before, which a rollback may have withdrawn.
            build = replace(build, labels={**build.labels, "nightly.forced": result.cache_bust})
        parents = {need.image: result.parents[need.image] for need in self._job.needs}
        return BuildOrder(
            build=build,
            parents={name: BuiltImage(parent.digest, parent.own_tag) for name, parent in parents.items()},
            own_tag=result.own_tag or "",
            tag=self._store.own_tags(result.own_tag or "")[0],
            log=self._log("log"),
            on_step=self._on_step,
            on_wait=functools.partial(self._on_step, waiting=True),
            priority=self._priority,
            last_spans=self._good.spans if self._good else (),
            cache_bust=result.cache_bust,
            night=self._bench.plan.lock.date,
            is_worth_sharding=lambda: is_worth_sharding(build.inputs, self._earlier_builds()),
            on_shard=self._bench.on_shard,
        )

    def _log(self, name: str) -> Path:
        return self._bench.logs.path(self._job.id, self._prefix + name)

    def _earlier_builds(self) -> list[tuple[Result, Record]]:
        """What the last real nights have built in the cells that share this build, newest first, with each night."""
        dates = self._store.records.scoped("").dates()[-RECENT_NIGHTS:]
        builds = []
        for night in filter(None, stop.in_parallel(self._bench.night, reversed(dates))):
            results = filter(None, map(night.find, self._bench.plan.sharers(self._job.id)))
            builds += [(result, night) for result in results if result.digest and result.spans][:1]
        return builds

    def _build_shard(self, order: BuildOrder, index: int, count: int) -> None:
        if order.is_worth_sharding():
            self._bench.shards(order.own_tag, lambda: self._bench.engine.builds.build_shard(order, index, count))
            self.result.end("build", f"shard {index} of {count} has ended")
        else:
            self.result.end("build", "its last builds compiled too little for shards to pay")

    def _build(self, order: BuildOrder, budget: retry.RetryBudget) -> None:
        bench, result = self._bench, self.result

        def build_first() -> SharedBuild:
            bench.started.add(order.own_tag)
            outcome = bench.engine.builds.build(order)
            stored_log = stop.spawn(lambda: bench.logs.upload(order.log))
            return SharedBuild(self._job.id, result.reason, order.log, outcome, stored_log)

        result.log = str(order.log)  # an interrupt may end the wait below
        self._built = built = bench.builds(order.own_tag, build_first)
        result.digest, result.log = built.outcome.digest, str(built.log)
        seconds = sum(span.seconds for span in built.outcome.spans)
        if built.first == self._job.id:
            result.spans, result.steps, result.seconds = built.outcome.spans, built.outcome.steps, round(seconds, 2)
            result.end("built", built.reason)
        else:
            result.end("reused", f"shares the build of {built.first.cell}")
        if built.outcome.failure:
            result.end("failed", built.outcome.error, built.outcome.failure)
        else:
            budget.seconds = retry.worth_waiting(seconds)

    def _describe_image(self, digest: str) -> None:
        images, name = self._store.images, self._job.name
        self.result.reference = images.reference(name, digest)
        if self.result.purpose:
            return
        self.result.size = images.size(name, digest)
        had: Collection[str] = ()
        if self._good:
            with contextlib.suppress(NightlyError):  # it may be gone
                had = images.layers(name, self._good.digest)
        if layers := images.layers(name, digest):
            self.result.pull = sum(size for layer, size in layers.items() if layer not in had)

    def _check(self, digest: str) -> None:
        last_good = self._good.digest if self._good else None
        order = CheckOrder(self._job, digest, self._baseline, self._on_step, last_good, self._prefix)
        self._verdicts = self._bench.engine.checks.start(order)
        self._await_verdicts(optional_too=False)
        reasons = []
        for outcome in self.result.outcomes:
            if outcome.rejects:
                where = f" on {outcome.platform}" if outcome.platform else ""
                reasons.append(f"{outcome.name} {outcome.status}{where}: {outcome.reason}")
        if reasons:
            self.result.end("rejected", "; ".join(reasons))

    def _baseline(self, benchmark: str) -> str | None:
        """What a benchmark is compared with: the last good image, or else what that one has yet to be as fast as."""
        options, job, good = self._bench.options, self._job, self._good
        if options.against or options.rebaseline or not good:
            return self._bench.plan.baseline(options.against, job.cell)
        own_images = self._store.images.reference(job.name, "sha256:")  # and not one that --against named
        # The note of a last good image is older than its optional benchmarks.
        night = self._bench.night(good.date)
        recorded = night.find(job.id) if night else None
        for outcome in (recorded or good.result).benchmarks:
            lags = outcome.name == benchmark and outcome.status != "passed"
            if lags and str(outcome.baseline).startswith(own_images):
                return outcome.baseline
        return good.result.reference

    def _await_verdicts(self, *, optional_too: bool) -> None:
        checks: list[CheckResult] = []
        benchmarks: list[CheckResult] = []
        for check, verdict in zip(self._job.checks, self._verdicts, strict=True):
            if check.spec.required or optional_too:
                (benchmarks if check.is_benchmark else checks).extend(stop.result(verdict))
        self.result.checks, self.result.benchmarks = checks, benchmarks

    def clean_up(self) -> None:
        """Waits for what no verdict depends on: optional checks, the log, the caches, and a second build."""
        result = self.result
        try:
            if self._verdicts and result.finished:
                self._await_verdicts(optional_too=True)
            if self._built:
                self._await_uploads(self._built)
            if self._bench.options.check_reproducible and self._order and result.digest and not result.purpose:
                self._compare_with_rebuild(self._order, result.digest)
        except Exception as error:
            logger.warning(
                f"{result.image} in {result.cell} lacks its optional checks or caches: {self._explain(error)}"
            )
        # Each check removes its own container, so none may be left running.
        with contextlib.suppress(stop.Interrupted):
            stop.all_done(self._verdicts)
        with stop.shielded():
            stop.all_done(self._verdicts, _CONTAINERS_END)
        if result.worked or not result.purpose:
            self._bench.observer.finished(result.model_copy(update={"image": self._shown_as.image}))

    def _await_uploads(self, built: SharedBuild) -> None:
        self.result.stored_log = stop.result(built.stored_log)
        stop.all_done(built.outcome.layer_exports)
        saves = built.outcome.cache_saves if built.first == self._job.id else ()
        if counts := [count for save in saves for count in stop.result(save)]:
            self.result.cache = CacheCounts(hits=sum(c.hits for c in counts), misses=sum(c.misses for c in counts))
            warn_if_in_vain(self.result, built.outcome.shards or self._shards_of_other_runs())

    def _shards_of_other_runs(self) -> list[Shard]:
        has_shards = self._job.build and self._job.build.image.shards
        tonight = self._bench.night(self._bench.plan.lock.date) if has_shards else None
        return tonight.shards if tonight else []

    def _compare_with_rebuild(self, order: BuildOrder, digest: str) -> None:
        def compare() -> CheckResult:
            order.on_step("building a second time")
            log = self._log(f"{REPRODUCIBLE}.log")
            return self._bench.engine.builds.compare_with_rebuild(replace(order, log=log), digest)

        self.result.checks = [*self.result.checks, self._bench.rebuilds(digest, compare)]

    def _explain(self, error: Exception) -> str:
        if isinstance(error, NightlyError | OSError | stop.Interrupted):
            return str(error) or "interrupted"
        log = self._log("bug.log")
        append_to_log(log, redact("".join(traceback.format_exception(error))))
        return f"a bug in nightly ({type(error).__name__}: {error}); please report it with {log}"
