"""What every part of recovery works with."""

import functools
from dataclasses import dataclass, field

from nightly.config.lock import Lock
from nightly.night.choosing import Work
from nightly.night.engine import MakeEngine, docker_engine
from nightly.night.observer import Observer
from nightly.night.request import Options
from nightly.night.stages import run_jobs
from nightly.plan.planner import Planner
from nightly.recover.upstreams import Mover, RealUpstreams, Upstreams
from nightly.store.record import Record, Result, now
from nightly.store.records import BISECT_SCOPE
from nightly.store.state import State
from nightly.store.store import Store
from nightly.support import stop


@dataclass(frozen=True)
class Context:
    """A project's store and planner, with the engine and the upstreams, both of which a test can replace."""

    store: Store
    state: State
    planner: Planner
    observer: Observer
    make_engine: MakeEngine = docker_engine
    upstreams: Upstreams = field(default_factory=RealUpstreams)

    @functools.cached_property
    def mover(self) -> Mover:
        """What moves this project's sources and bases between locks."""
        return Mover(self.planner.project.config.sources, self.upstreams)

    def run(self, work: Work, options: Options) -> Record:
        """Builds, checks and publishes jobs as a further run of their night."""
        return run_jobs(self.store, self.state, work, options, self.observer, make_engine=self.make_engine)

    def try_out(self, work: Work, options: Options, store: Store) -> Record:
        """Builds and checks jobs in the scope of `store`, as no part of any night."""
        record = run_jobs(store, self.state, work, options, self.observer, recorded=False, make_engine=self.make_engine)
        stop.check()
        return record

    def leave_to_prune(self, trials: list[Result]) -> None:
        """Records trials in the scope `bisect`, so that prune knows their images, and spares the verdicts for now."""
        self.store.records.scoped(BISECT_SCOPE).add_run(Record(lock=Lock.at(now()), images=trials))
