"""What every part of recovery works with."""

import functools
import uuid
from dataclasses import dataclass, field

from nightly.config.lock import Lock, Versioned
from nightly.night.choosing import Work
from nightly.night.engine import MakeEngine, docker_engine
from nightly.night.observer import Observer
from nightly.night.request import Options
from nightly.night.stages import run_jobs
from nightly.plan.planner import Planner
from nightly.records import kinds
from nightly.records.kinds import BISECT_SCOPE
from nightly.records.record import Record, Result
from nightly.records.records import Records
from nightly.records.store import Store
from nightly.recover.upstreams import Mover, RealUpstreams, Upstreams
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.state import State


class OutOfBuilds(Exception):
    """The night's budget does not cover the next step."""


class Budget:
    """A night's allowance of builds. Each spending is a document named `spent-DATE-COUNT-ID`."""

    def __init__(self, records: Records, date: str, limit: int) -> None:
        self._records, self._date, self._limit = records, date, limit

    def less(self, builds: int) -> "Budget":
        """The same budget, of which this many builds must be left."""
        return Budget(self._records, self._date, self._limit - builds)

    def spend(self, builds: int) -> None:
        """Books builds before they start, or raises OutOfBuilds."""
        if not builds:
            return
        if self._spent() + builds > self._limit:
            raise OutOfBuilds
        self._records.write(kinds.SPENT, f"{self._date}-{builds}-{uuid.uuid4().hex[:8]}", Versioned())
        # Of two machines that book at once, at least the later one sees both bookings here.
        if self._spent() > self._limit:
            raise OutOfBuilds

    def _spent(self) -> int:
        self._records.refresh()
        return sum(int(name.split("-")[2]) for name in self._records.named(kinds.SPENT, f"{self._date}-"))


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
