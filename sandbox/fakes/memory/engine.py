"""An engine that builds and checks nothing, and does what a test tells it to."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nightly.attempt.engine import Engine
from nightly.attempt.model import Options
from nightly.build.model import BuildOrder, BuildOutcome
from nightly.check.command import Commands
from nightly.check.local import PlatformEngines
from nightly.check.model import CheckOrder, RunRound, Task
from nightly.check.runner import CheckRunner
from nightly.config.model import Check, Config
from nightly.engine.containers import Exit
from nightly.plan.model import BUILD_LABEL, Build, PlannedCheck
from nightly.plan.recipe import native_platform
from nightly.plan.tree import Snapshots
from nightly.records.record import LANE_PREFIX, REPRODUCIBLE, CheckResult, Failure, Span
from nightly.records.store import Logs
from nightly.support.clock import now
from nightly.support.errors import CannotRun, NightlyError
from nightly.support.text import fingerprint
from sandbox.fakes.memory.registry import MemoryImages

_order: ContextVar[CheckOrder] = ContextVar("order")


@dataclass
class MemoryEngine:
    """What all runs' builds and checks have in common. Both hooks may wait."""

    compiles: Callable[[BuildOrder], bool] = lambda order: True
    passes: Callable[[CheckOrder, PlannedCheck], bool] = lambda order, check: True
    # For `fail-on: new-failures`: given a digest and the tests to run, or none for all, whether each passes.
    run_tests: Callable[[str, Sequence[str]], Mapping[str, bool]] = lambda digest, tests: {}
    can_run: Callable[[Check], bool] = lambda check: True
    builders: int = 1
    is_down: bool = False
    pools: int = 0  # that runs have made
    built: dict[str, BuildOrder] = field(default_factory=dict)  # by the digest that came of it
    _serial: Iterator[int] = field(default_factory=itertools.count)

    def __call__(
        self, config: Config, logs: Logs, options: Options, snapshots: Snapshots, beside: Engine | None
    ) -> Engine:
        """The engine as one run sees it. This is a `MakeEngine`, and its check runner is the real one."""
        store, state = logs.store, logs.state
        self.pools += not beside
        assert isinstance(store.images, MemoryImages)
        lanes: Any = _Lanes(self)
        commands, engines = Commands(config, store, state, snapshots), PlatformEngines(lanes, (), lambda _: [])
        checks = _Checks(store, commands, engines, logs, chosen_baseline=False, rebaseline=options.rebaseline)
        return Engine(_Builds(self, store.images), checks)

    def new_digest(self, order: BuildOrder) -> str:
        """The digest of a finished build. No two are equal."""
        digest = "sha256:" + fingerprint(next(self._serial), 64)
        self.built[digest] = order
        return digest


@dataclass
class _Builds:
    engine: MemoryEngine
    images: MemoryImages

    def prepare(self, builds: Collection[Build]) -> None:
        if self.engine.is_down:
            raise CannotRun("the engine cannot be reached")

    def build(self, order: BuildOrder) -> BuildOutcome:
        order.log.touch()
        started, compiled = now(), self.engine.compiles(order)
        spans = [Span(lane=f"{LANE_PREFIX}memory", started=started, seconds=(now() - started).total_seconds())]
        if not compiled:
            return BuildOutcome(error="a.cpp:1:1: error", failure=Failure(cause="step", step="[1/1] RUN"), spans=spans)
        digest = self.engine.new_digest(order)
        try:
            self.images.push(order.build.name, digest, {**order.build.labels, BUILD_LABEL: order.own_tag}, order.tag)
        except NightlyError as error:
            return BuildOutcome(error=str(error), failure=Failure(cause="network"), spans=spans)
        return BuildOutcome(digest=digest, spans=spans)

    def build_shard(self, order: BuildOrder, index: int, count: int) -> None:
        """There is no cache to fill."""

    def count_builders(self, platform: str) -> int:
        return self.engine.builders

    def compare_with_rebuild(self, order: BuildOrder, digest: str) -> CheckResult:
        return CheckResult(name=REPRODUCIBLE, status="passed", required=False)

    def finish(self) -> None:
        """There are no caches to upload."""


class _Checks(CheckRunner):
    """Lets the hook `passes` see the order that a command belongs to."""

    def start(self, order: CheckOrder) -> list[Future[list[CheckResult]]]:
        _order.set(order)  # the threads that start here inherit it
        return super().start(order)


@dataclass
class _Lanes:
    """Stands in for `check.local.DockerLanes`, with no containers and no queue."""

    memory: MemoryEngine

    def engine(self) -> SimpleNamespace:
        return SimpleNamespace(platform=native_platform())

    def require(self, spec: Check, platform: str) -> None:
        if not self.memory.can_run(spec):
            raise CannotRun("no GPU")

    def allocate(self, task: Task) -> AbstractContextManager[RunRound]:
        self.require(task.spec, task.platform)
        task.on_start()
        if task.spec.fails_on_new:
            return nullcontext(lambda out: self._run_suite(task, out))
        order = _order.get()
        check = next(check for check in order.job.checks if check.spec is task.spec)
        return nullcontext(lambda out: Exit(0 if self.memory.passes(order, check) else 1))

    def _run_suite(self, task: Task, out: Path) -> Exit:
        results = self.memory.run_tests(task.images[0].rpartition("@")[2], task.tests)
        cases = [f'<testcase name="{test}">{"" if ok else "<failure/>"}</testcase>' for test, ok in results.items()]
        out.mkdir(parents=True)
        (out / "junit.xml").write_text(f"<testsuite>{''.join(cases)}</testsuite>")
        return Exit(0 if all(results.values()) else 1)
