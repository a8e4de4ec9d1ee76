"""Runs all of a command's attempts, on one pool of builders."""

import contextlib
import functools
import itertools
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from nightly.attempt.engine import MakeEngine
from nightly.attempt.job import Bench, JobRun
from nightly.attempt.model import Attempt, Observer, Options, Outcome
from nightly.attempt.reuse import Reuse
from nightly.attempt.scheduler import Node
from nightly.plan.model import Build, Plan
from nightly.plan.tree import Snapshots
from nightly.records.history import History
from nightly.records.record import JobId, Result, Shard
from nightly.records.store import Logs, Store
from nightly.support import retry, stop
from nightly.support.state import State
from nightly.support.stop import Once

_WIND_DOWN = 3.5  # seconds for builds and containers to end after a signal


class Ledger(Protocol):
    """Whoever keeps account of all that is tried."""

    def add_attempt(self, result: Result) -> None:
        """Takes a result that is under way, and is filled in until `save` is called for it."""

    def add_shard(self, shard: Shard) -> None:
        """Takes a shard that has ended."""

    def save(self, result: Result) -> None:
        """Hears that a result is whole."""


class Executor:
    """Builds and checks. Equal builds and checks run once, whichever attempts ask for them."""

    def __init__(
        self,
        store: Store,
        state: State,
        plan: Plan,
        history: History,
        options: Options,
        observer: Observer,
        make_engine: MakeEngine,
        ledger: Ledger,
        preferred: Sequence[Result] = (),
    ) -> None:
        self._store, self._state, self._plan, self._history = store, state, plan, history
        self._options, self._observer, self._make_engine, self._ledger = options, observer, make_engine, ledger
        self._preferred = preferred
        self._run_id = uuid.uuid4().hex[:8]
        self._cleanups = contextlib.ExitStack()
        self._reuses: Once[Reuse] = Once()
        self._benches: Once[Bench] = Once()
        self._open_benches: list[Bench] = []
        self._push_access: Once[None] = Once()
        self._prepared: set[tuple[str | None, str | None, str]] = set()
        self._threads: list[Future[Any]] = []
        self._numbers = itertools.count(1)
        self.priorities: Mapping[Node, float] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Attempts can be submitted in this block. At its end they have all ended, or been told to by a signal."""
        with self._cleanups:
            try:
                yield
            finally:
                self.wait()

    def wait(self) -> None:
        """Waits until all attempts have cleaned up."""
        try:
            stop.all_done(self._threads)
        except stop.Interrupted:
            with stop.shielded():
                stop.all_done(self._threads, _WIND_DOWN)

    def _store_of(self, scope: str | None) -> Store:
        return self._store if scope is None else self._store.scoped(scope)

    def _reuse(self, scope: str | None) -> Reuse:
        return self._reuses(scope, lambda: Reuse(self._store_of(scope), self._history, self._preferred))

    def _bench(self, scope: str | None = None, against: str | None = None) -> Bench:
        def make() -> Bench:
            is_first = (scope, against) == (None, None)
            options = self._options if is_first else Options(jobs=self._options.jobs, against=against)
            logs = Logs(self._store_of(scope), self._state, self._plan.lock.date, self._run_id)
            beside = None if is_first else self._bench().engine
            snapshots = Snapshots(self._cleanups.enter_context(self._state.scratch()))
            engine = self._make_engine(self._plan.project.config, logs, options, snapshots, beside)
            self._cleanups.callback(engine.builds.finish)
            reuse, on_shard = self._reuse(scope), self._ledger.add_shard
            bench = Bench(self._plan, self._history, options, self._observer, logs, engine, reuse, on_shard)
            self._open_benches.append(bench)
            return bench

        return self._benches((scope, against), make)

    def preview(self, attempt: Attempt) -> Outcome:
        """Which of the images exist, and which would be built. It needs no engine."""
        return self._reuse(attempt.scope).preview(attempt)

    def has_built(self, result: Result) -> bool:
        """Whether a build of this image began in this command."""
        return any(result.own_tag in bench.started for bench in self._open_benches)

    def width(self, build: Build) -> int:
        """How many such builds can run at once, each on a builder of its own."""
        return self._bench().engine.builds.count_builders(build.platforms[0])

    def prepare(self, attempts: Iterable[Attempt]) -> None:
        """The preflight of attempts that have no preview yet."""
        self.preflight((attempt, self.preview(attempt)) for attempt in attempts)

    def preflight(self, previews: Iterable[tuple[Attempt, Outcome]]) -> None:
        """Tries the sources, builders, push access and lanes that these attempts of one scope will need."""
        bench, jobs, digests, builds = self._bench(), [], {}, {}
        for attempt, preview in previews:
            bench = self._bench(attempt.scope, attempt.against)
            for job in attempt.jobs:
                result = preview[job.id]
                if job.build and result.status in ("build", "reuse"):
                    jobs.append(job)
                    digests[job.id] = result.digest
                    if bench.options.check_reproducible or not result.digest:
                        builds[attempt.scope, result.key, result.cache_bust] = job.build
        new = [build for identity, build in builds.items() if identity not in self._prepared]
        if new:
            stop.in_parallel(self._check_push_access, sorted({job.name for job in jobs}))
            bench.engine.builds.prepare(new)
            self._prepared.update(builds)
        bench.engine.checks.prepare(jobs, digests)

    def _check_push_access(self, image: str) -> None:
        self._push_access(image, lambda: self._store.images.check_push_access(image))

    def submit(self, attempt: Attempt) -> Future[Outcome]:
        """Starts each job as soon as those that it needs have passed. The future has their verdicts."""
        bench, number = self._bench(attempt.scope, attempt.against), next(self._numbers)
        verdicts: dict[JobId, Future[Result]] = {}
        for job in attempt.jobs:
            run = JobRun(bench, attempt, job, number, self.priorities.get(job.id, 0))
            self._ledger.add_attempt(run.result)
            verdicts[job.id] = stop.spawn(functools.partial(self._run, run, [verdicts[need] for need in job.needs]))
            self._threads.append(verdicts[job.id])
        return stop.spawn(lambda: {job_id: stop.result(verdict) for job_id, verdict in verdicts.items()})

    def _run(self, run: JobRun, needs: Sequence[Future[Result]]) -> Result:
        def clean_up() -> None:
            run.clean_up()
            self._ledger.save(run.result)

        with retry.quick_tries() as budget:
            run.reach_verdict(needs, budget)
            self._threads.append(stop.spawn(clean_up))
        return run.result
