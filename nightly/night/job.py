"""One job, which is one image of one cell, from start to end: build, check, publish, clean up."""

import contextlib
import functools
import traceback
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

from nightly.build.model import BuildOrder, BuildOutcome, BuiltImage
from nightly.check.model import CheckOrder
from nightly.night.choosing import Work
from nightly.night.engine import Engine
from nightly.night.journal import Journal
from nightly.night.observer import Observer
from nightly.night.request import Options
from nightly.night.reuse import Decision, Reuse
from nightly.night.scheduler import Turn
from nightly.plan.model import Build, Job
from nightly.publish.publisher import WITHDRAWN, Publisher
from nightly.records.logs import Logs
from nightly.records.notes import Forced
from nightly.records.record import LANE_PREFIX, REPRODUCIBLE, CacheCounts, CheckResult, Failure
from nightly.records.store import Store
from nightly.support import retry, stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError
from nightly.support.log import logger
from nightly.support.once import Once
from nightly.support.secrets import redact

_CONTAINERS_END = 3.0  # seconds after a signal


@dataclass(frozen=True)
class SharedBuild:
    """A build, as all the jobs with its key see it."""

    first: Job  # the one that asked first
    log: Path
    outcome: BuildOutcome
    stored_log: Future[str | None]


@dataclass(frozen=True)
class Tools:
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
    rebuilds: Once[CheckResult] = field(default_factory=lambda: Once(keep_errors=True))


class JobRun:
    """One job under way. Its result changes here and nowhere else."""

    def __init__(self, tools: Tools, turn: Turn) -> None:
        self._tools, self._turn, self._job = tools, turn, turn.job
        self._result = turn.job.blank_result()
        self._order: BuildOrder | None = None
        self._built: SharedBuild | None = None
        self._retry_budget = retry.RetryBudget(0)
        self._verdicts: list[Future[list[CheckResult]]] = []

    def run(self) -> None:
        """Does the job. Those that need its image start before the cleaning up."""
        with retry.budget(0) as self._retry_budget:
            try:
                stop.check()
                if build := self._ready_build():
                    decision = self._reuse_or_build(build)
                    if digest := self._result.digest:
                        self._check(digest)
                        self._publish(build, digest, decision)
            except stop.Interrupted:
                self._set(status="cancelled", reason="the run was interrupted")
            except Exception as error:  # even a bug must cost only this image
                self._set(status="failed", reason=self._explain(error), failure=Failure(cause="other"))
            self._set(
                reason=redact(self._result.reason), finished=None if self._result.status == "cancelled" else now()
            )
            self._tools.journal.update(self._result)
            self._turn.verdict.set_result(self._result)
            self._clean_up()
        self._tools.journal.update(self._result)
        self._tools.observer.finished(self._result)

    def _ready_build(self) -> Build | None:
        job, turn = self._job, self._turn
        if turn.failed_variants:
            self._set(status="blocked", reason=f"comes after the variant {turn.failed_variants[0]}, which did not pass")
        elif not job.error and (lacking := [need.image for need in turn.needs if not need.good]):
            self._set(status="blocked", reason=f"needs {', '.join(lacking)}, which did not pass")
        elif not job.build:
            self._set(status="failed", reason=job.error, failure=Failure(cause="input"))
        else:
            return job.build
        return None

    def _reuse_or_build(self, build: Build) -> Decision:
        tools = self._tools
        self._order = order = self._build_order(build)
        self._set(own_tag=order.own_tag)
        decision = tools.reuse.decide(self._job, build, {name: image.digest for name, image in order.parents.items()})
        if decision.refused:
            raise NightlyError(decision.reason)
        if decision.digest:
            self._set(status="reused", reason=decision.reason, digest=decision.digest)
        elif build.key in tools.work.left_to_others:
            self._set(status="blocked", reason="several cells share this image, and `--shared only` has not built it")
        else:
            self._build(order, decision.reason)
        if digest := self._result.digest:
            images = tools.store.images
            self._set(reference=images.reference(build.name, digest), size=images.size(build.name, digest))
            self._set(pull=self._bytes_to_pull(digest))
        return decision

    def _build_order(self, build: Build) -> BuildOrder:
        tools, forced = self._tools, build.key in self._tools.work.forced
        parents = {need.image: BuiltImage(need.digest or "", need.own_tag or "") for need in self._turn.needs}
        tag = tools.store.own_tags(build.own_tag({name: image.digest for name, image in parents.items()}))[0]
        good, forced_before = tools.reuse.last_good(self._job.id), tools.reuse.last_forced(build)
        if forced:  # or equal files would give the digest of before, which a rollback may have withdrawn
            build = replace(build, labels={**build.labels, "nightly.forced": tools.logs.run_id})
        return BuildOrder(
            build=build,
            parents=parents,
            tag=f"{tag}_forced-{tools.logs.run_id}" if forced else tag,  # the good build keeps its key for now
            log=tools.logs.path(self._job.id, "log"),
            on_step=functools.partial(tools.observer.step, self._job.id),
            on_wait=functools.partial(tools.observer.step, self._job.id, waiting=True),
            priority=self._turn.priority,
            last_builders={span.lane.removeprefix(LANE_PREFIX) for span in (good.spans if good else ())},
            cache_bust=tools.logs.run_id if forced else forced_before.cache_bust if forced_before else "",
        )

    def _build(self, order: BuildOrder, reason: str) -> None:
        tools = self._tools

        def build_first() -> SharedBuild:
            outcome = tools.engine.builds.build(order)
            return SharedBuild(self._job, order.log, outcome, stop.spawn(lambda: tools.logs.upload(order.log)))

        self._set(log=str(order.log))
        self._built = built = tools.builds(order.own_tag, build_first)
        outcome = built.outcome
        self._set(digest=outcome.digest, failure=outcome.failure, log=str(built.log))
        if built.first is self._job:
            seconds = round(sum(span.seconds for span in outcome.spans), 2)
            self._set(status="built", reason=reason, spans=outcome.spans, seconds=seconds)
        else:
            self._set(status="reused", reason=f"shares the build of {built.first.cell.name}")
        if outcome.failure:
            self._set(status="failed", reason=outcome.error)
        else:
            self._retry_budget.seconds = retry.worth_waiting(sum(span.seconds for span in outcome.spans))

    def _bytes_to_pull(self, digest: str) -> int | None:
        images, name, good = self._tools.store.images, self._job.name, self._tools.reuse.last_good(self._job.id)
        had: Collection[str] = ()
        if good and good.result.digest:
            with contextlib.suppress(NightlyError):  # it may be gone
                had = images.layers(name, good.result.digest)
        layers = images.layers(name, digest)
        return sum(size for layer, size in layers.items() if layer not in had) if layers else None

    def _check(self, digest: str) -> None:
        tools, job = self._tools, self._job
        good = tools.reuse.last_good(job.id)
        baseline = tools.work.plan.baseline(tools.options.against, job.cell) or (good and good.result.reference) or None
        on_step = functools.partial(tools.observer.step, job.id)
        self._verdicts = tools.engine.checks.start(CheckOrder(job, digest, baseline, on_step))
        self._await_verdicts(optional_too=False)
        if rejecting := [outcome for outcome in self._result.outcomes if outcome.rejects]:
            reason = "; ".join(
                f"{one.name} {one.status}{f' on {one.platform}' if one.platform else ''}: {one.reason}"
                for one in rejecting
            )
            self._set(status="rejected", reason=reason)

    def _await_verdicts(self, optional_too: bool) -> None:
        checks: list[CheckResult] = []
        benchmarks: list[CheckResult] = []
        for check, verdict in zip(self._job.checks, self._verdicts, strict=True):
            if check.spec.required or optional_too:
                (benchmarks if check.is_benchmark else checks).extend(stop.result(verdict))
        self._set(checks=checks, benchmarks=benchmarks)

    def _publish(self, build: Build, digest: str, decision: Decision) -> None:
        tools = self._tools
        built_from = [digest, *(need.digest or "" for need in self._turn.needs)]
        if self._result.good and any(map(tools.store.records.is_withdrawn_now, built_from)):
            self._set(status="rejected", reason=WITHDRAWN)
        if not self._result.good:
            return
        if build.key in tools.work.forced and self._order:
            date, cache_bust = tools.work.plan.lock.date, self._order.cache_bust
            forced = Forced(cache_bust=cache_bust, date=date, digest=digest, written=now())
            tools.publisher.adopt_forced(self._job, self._order.own_tag, forced)
        if self._job.id in tools.work.supporting:
            return
        for tag in tools.publisher.publish(self._job, self._result, digest, decision.replaces_tags):
            self._set(tags=[*self._result.tags, tag.reference])
            if tag.moves:
                self._set(moving_tags=[*self._result.moving_tags, tag.reference])

    def _clean_up(self) -> None:
        """Waits for what no tag depends on: mirrors, optional checks, the log, the caches, and a second build."""
        try:
            if self._result.good and self._result.tags:
                self._tools.publisher.mirror(self._job)
            if self._verdicts and self._result.status != "cancelled":
                self._await_verdicts(optional_too=True)
            if built := self._built:
                self._set(stored_log=stop.result(built.stored_log))
                saves = built.outcome.cache_saves if built.first is self._job else []
                if counts := [count for save in saves for count in stop.result(save)]:
                    self._set(cache=CacheCounts(hits=sum(c.hits for c in counts), misses=sum(c.misses for c in counts)))
            if self._tools.options.check_reproducible and self._order and (digest := self._result.digest):
                self._compare_with_rebuild(self._order, digest)
        except Exception as error:
            where = f"{self._job.name} in {self._job.cell.name}"
            logger.warning(f"{where} lacks its optional checks or caches: {self._explain(error)}")
        # Each check removes its own container, so none may be left running.
        with contextlib.suppress(stop.Interrupted):
            stop.all_done(self._verdicts)
        with stop.shielded():
            stop.all_done(self._verdicts, _CONTAINERS_END)

    def _compare_with_rebuild(self, order: BuildOrder, digest: str) -> None:
        def compare() -> CheckResult:
            order.on_step("building a second time")
            log = self._tools.logs.path(self._job.id, f"{REPRODUCIBLE}.log")
            return self._tools.engine.builds.compare_with_rebuild(replace(order, log=log), digest)

        self._set(checks=[*self._result.checks, self._tools.rebuilds(digest, compare)])

    def _set(self, **fields: object) -> None:
        self._result = self._result.updated(**fields)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, NightlyError | OSError | stop.Interrupted):
            return str(error) or "interrupted"
        log = self._tools.logs.path(self._job.id, "bug.log")
        self._tools.logs.append(log, redact("".join(traceback.format_exception(error))))
        return f"a bug in nightly ({type(error).__name__}: {error}); please report it with {log}"
