"""An engine that builds and checks nothing, and does what a test tells it to."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from nightly.build.model import BuildOrder, BuildOutcome
from nightly.check.model import CheckOrder
from nightly.config.model import Config
from nightly.night.engine import Engine
from nightly.plan.model import BUILD_LABEL, Build, Job, PlannedCheck
from nightly.records.record import LANE_PREFIX, REPRODUCIBLE, CheckResult, Failure, JobId, Span
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError
from nightly.support.text import fingerprint
from sandbox.memory.registry import MemoryImages


@dataclass
class MemoryEngine:
    """What all runs' builds and checks have in common. Both hooks may wait."""

    compiles: Callable[[BuildOrder], bool] = lambda order: True
    passes: Callable[[CheckOrder, PlannedCheck], bool] = lambda order, check: True
    built: dict[str, BuildOrder] = field(default_factory=dict)  # by the digest that came of it
    _serial: Iterator[int] = field(default_factory=itertools.count)

    def __call__(self, config: Config, store: Store, *_: object) -> Engine:
        """The engine as one run sees it. This is a `night.engine.MakeEngine`."""
        assert isinstance(store.images, MemoryImages)
        return Engine(_Builds(self, store.images), _Checks(self))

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
        """There is no builder to reach."""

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

    def compare_with_rebuild(self, order: BuildOrder, digest: str) -> CheckResult:
        return CheckResult(name=REPRODUCIBLE, status="passed", required=False)

    def finish(self) -> None:
        """There are no caches to upload."""


@dataclass
class _Checks:
    engine: MemoryEngine

    def prepare(self, jobs: list[Job], digests: Mapping[JobId, str | None]) -> None:
        """There is no engine to reach."""

    def start(self, order: CheckOrder) -> list[Future[list[CheckResult]]]:
        return [stop.spawn(functools.partial(self._verdict, order, check)) for check in order.job.checks]

    def _verdict(self, order: CheckOrder, check: PlannedCheck) -> list[CheckResult]:
        started, passed, required = now(), self.engine.passes(order, check), check.spec.required
        span = Span(lane=check.spec.lane, started=started, seconds=(now() - started).total_seconds())
        result = CheckResult(
            name=check.name,
            status="passed" if passed else "failed",
            required=required,
            rejects=required and not passed,
            span=span,
        )
        return [result]
