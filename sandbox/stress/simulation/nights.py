"""One project's nights. Each has its run, and whatever else the dice add within the same few minutes."""

import functools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any

from nightly.attempt.model import Options
from nightly.build.model import BuildOrder
from nightly.check.model import CheckOrder
from nightly.config.lock import Lock
from nightly.night.request import LockChoice, Request, Selection
from nightly.operate.promote import Choice, promote
from nightly.operate.rollback import resume, roll_back
from nightly.plan.model import PlannedCheck
from nightly.records.record import Record, Result
from nightly.records.store import Store
from nightly.support.clock import now
from nightly.support.errors import NightlyError, TransientError, UsageError, collecting_warnings
from nightly.support.reference import tag_of
from sandbox.fakes.memory.project import MemoryProject
from sandbox.fakes.memory.upstreams import commit_id
from sandbox.stress.simulation.audit import CELLS, KEEP_LAST, MIRROR, PRODUCTION, Audit
from sandbox.stress.simulation.suite import BROKEN_BY_COMMITS, Suite
from sandbox.stress.simulation.world import Killed, Process, World

_DAY = 86400


class Nights:
    """A project, the people and machines that work on it, and the faults that they meet."""

    def __init__(self, folder: Path, seed: str) -> None:
        self._dice = random.Random(seed)
        self.world, self.tally = World(self._dice), Counter[str]()
        self._project = MemoryProject(folder)
        if self._dice.random() < 0.5:
            self._project.config["recover"] = {"hold": "2d", "bisect": True, "builds": 8}
        checks = self._project.config["images"]["app"]["checks"]
        checks["gpu"] = {"run": ["gpu"], "allow-skip": True}
        self._project.config["lanes"] = {"a100": {}, "h100": {}}
        checks |= {lane: {"run": ["kernels"], "lane": lane} for lane in ("a100", "h100")}
        self._project.config["build"] = {"refresh": self._dice.choice(("2d", "3d", "7d"))}
        self._shares_app = self._dice.random() < 0.4
        if self._shares_app:
            del self._project.config["images"]["app"]["args"]
        checks["flaky"] = {"run": ["flaky"], "after": "works", "retries": 1}
        self._suite, self._faults = Suite(self._dice, self.tally), ["build", "app", "child", "gpu", "h100"]
        if self._dice.random() < 0.5:
            checks["suite"] = {"run": ["suite"], "fail-on": "new-failures"}
            self._project.engine.run_tests = self._run_tests
            self._faults += BROKEN_BY_COMMITS
        if self._dice.random() < 0.5:
            self._project.config["mirrors"] = [MIRROR]
        self._flaked: set[str] = set()
        self._audit = Audit(self._project, self.tally)
        self._project.engine.compiles, self._project.engine.passes = self._compiles, self._passes
        self._project.engine.can_run = lambda check: self._has_gpu or check.run != ("gpu",)
        self._audit.signs = self._dice.random() < 0.5
        if self._audit.signs:
            self._project.config["sign"] = {"key": "cosign.key"}
        self._project.registry.now = self.world.now
        self._version = self._newest_version = 1
        self._bad_commits: dict[str, str] = {}  # and what fails with each
        # What each taking of downloads got: nothing amiss, or a package that breaks the image of this name.
        self._packages: dict[tuple[str, str, str], str] = {}
        self._package = ""  # which tonight's index has
        self._passed: dict[str, set[str]] = defaultdict(set)  # the names of checks, by digest
        self._locks: list[Lock] = []
        self._ran: set[str] = set()  # the cells whose runs have ended tonight
        self._outage = (0.0, 0.0)
        self._mirror_is_down = self._has_gpu = self._calm = self._disturbed = False
        self._by_hand: list[Callable[[Store], object]] = []  # to be said again if the night is disturbed

    def play(self, day: int) -> list[str]:
        """Plays one night to its end, resumes what was cut short, and gives the promises that were not kept."""
        self.world.seconds = day * _DAY + 5 * 3600
        self._calm = self._disturbed = False
        self._by_hand, first = [], len(self._locks)
        processes = self._start_the_night()
        self.world.run()
        self._calm = True
        self._collect(processes)
        if self._disturbed:
            self._resume(self._locks[first:])
        elif forced := next(
            (p.result() for name, p in processes if name == "forced builds" and not p.exception()), None
        ):
            self._audit.force_stands(forced)
        self._audit.all_is_quiet()
        if "mirrors" in self._project.config and not self._mirror_is_down and self._ran == set(CELLS):
            self._audit.mirror_is_current()
            self.tally["nights with the mirror compared"] += 1
        self._audit.night_ended()
        self.tally["nights"] += 1
        return self._audit.broken

    def _start_the_night(self) -> list[tuple[str, Future[Any]]]:
        dice = self._dice
        begins = self.world.seconds + dice.uniform(0, 150)
        self._outage = (begins, begins + dice.choice((2, 20, 120))) if dice.random() < 0.1 else (0, 0)
        self._package = dice.choice(("", "", "", "app", "child"))
        self._mirror_is_down, self._has_gpu = dice.random() < 0.15, dice.random() < 0.7
        self._suite.next_night()
        self._ran.clear()
        cells = dice.choice([[None], [None], CELLS])
        actions: list[tuple[str, Callable[[Store], object]]] = [
            *(("runs", functools.partial(self._night, len(self._locks), cell)) for cell in cells)
        ]
        if self._shares_app and cells is CELLS:
            actions = [("workflows", functools.partial(self._workflow, len(self._locks)))]
        others: list[tuple[str, float, Callable[[Store], object]]] = [
            ("runs", 0.35, self._later_night),
            ("replays", 0.1, self._replay),
            ("repairs with --failed", 0.15, self._finish_failed),
            ("forced builds", 0.2, self._force),
            ("prunes", 0.5, self._prune),
            ("prunes", 0.1, self._prune),
            ("runs in a scope", 0.1, self._scope),
            ("runs with --ref", 0.1, self._ref),
            ("promotions", 0.2, self._promotion()),
            ("resumes", 0.3, self._resumption())
            if self._audit.paused and dice.random() < 0.8
            else ("rollbacks", 0.1, self._rollback()),
        ]
        delays = [dice.uniform(0, 30) for _ in actions]
        for name, chance, action in others:
            if dice.random() < chance:
                actions.append((name, action))
                if name in ("promotions", "resumes", "rollbacks"):
                    self._by_hand.append(action)
                delays.append(dice.uniform(0, 30) if name == "prunes" else dice.uniform(31, 100))
                if name == "forced builds" and dice.random() < 0.4:  # somebody takes it for dead
                    actions.append(("repairs beside a forced build", dice.choice((self._finish_failed, self._repair))))
                    delays.append(delays[-1] + dice.uniform(3, 15))
        return [(name, self._start(action, delay)) for (name, action), delay in zip(actions, delays, strict=True)]

    def _start(self, action: Callable[[Store], object], delay: float) -> Future[Any]:
        process = Process()
        if not self._calm and self._dice.random() < 0.1:
            process.dies_at = self.world.seconds + delay + self._dice.expovariate(1 / 40)
        if self._dice.random() < 0.1:
            process.skew = timedelta(days=self._dice.choice((-30, -0.1, 0.1, 30)))
            self.tally["wrong clocks"] += 1

        def run() -> object:
            store = self._project.registry.store(self._network)
            store.set_clock()
            with collecting_warnings() as warnings:
                try:
                    return action(store)
                finally:
                    self._audit.warned += "".join(warning for warning in warnings if "`nightly promote`" in warning)

        return self.world.start(process, delay, run)

    def _collect(self, processes: list[tuple[str, Future[Any]]]) -> None:
        for name, process in processes:
            error = process.exception(timeout=0)  # a run that hangs is an error too
            self.tally["refusals" if isinstance(error, UsageError) else name] += 1
            if isinstance(error, Killed):
                self.tally["kills"] += 1
                self._disturbed = True
            elif error and not isinstance(error, NightlyError):
                raise error

    def _resume(self, locks: list[Lock]) -> None:
        """What a user does after a kill or an outage: perhaps `--failed`, and then the same again."""
        self._ran.clear()  # a run that met an outage has only warned of its mirror
        steps: list[Callable[[Store], object]] = [functools.partial(self._run, lock) for lock in locks]
        if self._dice.random() < 0.5:
            steps.insert(0, self._finish_failed)
        for step in [*self._by_hand, *steps]:
            process = self._start(step, 0)
            self.world.run()
            self._collect([("resumed runs", process)])

    # What people and cron do.

    def _night(self, number: int, cell: str | None, store: Store, shared: str | None = None) -> Record:
        if len(self._locks) <= number:
            self._locks.append(self._project.lock(now(), {"up": self._move_upstream()}))
        return self._run(self._locks[number], store, cell=cell, shared=shared)

    def _workflow(self, number: int, store: Store) -> None:
        """One job builds what the cells share, and then each cell has a job of its own."""
        self._night(number, None, store, "only")
        self._ran.clear()
        stores = {cell: self._project.registry.store(self._network) for cell in CELLS}
        jobs = [self.world.spawn(functools.partial(self._night, number, cell, stores[cell], "never")) for cell in CELLS]
        for job in jobs:
            self.world.first_done([job])
        for job in jobs:
            job.result()

    def _later_night(self, store: Store) -> Record:
        self._locks.append(self._project.lock(now() + timedelta(hours=1), {"up": self._move_upstream()}))
        return self._run(self._locks[-1], store, cell=self._dice.choice((None, *CELLS)))

    def _replay(self, store: Store) -> Record | None:
        return self._run(self._dice.choice(self._locks[-6:]), store) if self._locks else None

    def _finish_failed(self, store: Store, night: str | None = None) -> None:
        self._audit.run_begins("", set())
        record = self._project.build(Request(Selection(failed=True), LockChoice(night=night), Options()), store)
        self.world.check_alive()
        self._audit.run_ended(record)
        self.tally["images that --failed finished"] += sum(result.status == "built" for result in record.images)

    def _repair(self, store: Store) -> None:
        if self._locks:
            self._finish_failed(store, self._locks[-1].date)

    def _force(self, store: Store) -> Record | None:
        if not self._locks:
            return None
        lock, image = self._locks[-1], self._dice.choice(("app", "child", None))
        if image == "child" and self._dice.random() < 0.5:  # with a newer commit, which must not reach the parent's tag
            lock = self._project.lock(lock.time, {"up": self._new_commit()})
        return self._run(lock, store, cell=self._dice.choice((None, *CELLS)), image=image, force=True)

    def _prune(self, store: Store) -> object:
        return self._project.prune(store, keep_last=KEEP_LAST)

    def _scope(self, store: Store) -> Record:
        """A pull request, with the head or with a commit of its own."""
        version = self._unreviewed_commit() if self._dice.random() < 0.5 else self._version
        self._audit.run_begins("", set())
        return self._project.run(self._project.lock(now(), {"up": version}), store.scoped("try"))

    def _ref(self, store: Store) -> Record:
        lock = self._project.lock(now() + timedelta(hours=2), {"up": self._unreviewed_commit()})
        lock.scope = LockChoice(refs=["up=refs/pull/7/head"]).trial
        self._audit.run_begins("", set())
        return self._project.run(lock, store)

    def _unreviewed_commit(self) -> int:
        version = 1000 + len(self._audit.unreviewed)
        self._audit.unreviewed.add(commit_id("up", version))
        return version

    # Each of these three is chosen once, so that it can be said again.

    def _rollback(self) -> Callable[[Store], object]:
        cell = self._dice.choice(CELLS)
        return lambda store: self._audit.rolled_back(lambda: roll_back(self._project.planner, store, [cell], None))

    def _resumption(self) -> Callable[[Store], object]:
        cell = self._dice.choice(sorted(self._audit.paused)).cell

        def act(store: Store) -> None:
            resume(self._project.planner, store, [cell])
            self._audit.paused = {job_id: at for job_id, at in self._audit.paused.items() if job_id.cell != cell}

        return act

    def _promotion(self) -> Callable[[Store], object]:
        date = self._dice.choice(self._locks[-3:]).date if self._locks else "26010105"
        template, to = self._dice.choice([("${{ cell }}-stable", None), (None, PRODUCTION)])
        address = to or self._project.registry.address

        def act(store: Store) -> None:
            self._audit.promoted = {key: at for key, at in self._audit.promoted.items() if key[0] != address}
            for one in promote(self._project.planner.project, store, Choice(date), template=template, to=to):
                self._audit.promoted |= {(address, one.image, tag_of(tag)): one.digest for tag in one.tags}

        return act

    def _run(self, lock: Lock, store: Store, force: bool = False, **choice: Any) -> Record:
        forced = {choice["image"]} if choice.get("image") else {"app", "child"}
        self._audit.run_begins(lock.date, forced if force else set(), lock.sources["up"].commit)
        had_tags = {(cell, image) for image, tags in self._project.registry.tags.items() for cell in tags}
        record = self._project.run(lock, store, force=force, **choice)
        self.world.check_alive()
        self._audit.run_ended(record)
        self._ran.update(result.cell for result in record.images)
        for result in record.images:
            verdict = next((check for check in result.checks if check.name == "gpu"), None)
            if verdict and verdict.status == "failed" and not self._disturbed:
                self._audit.failed.add(result.digest or "")
            if result.digest:
                self._audit.broken += self._suite.broken_promises(result, self._fault_of(result.digest))
            self._judge_blame(result, lock.date, had_a_good_image=result.job_id in had_tags)
        refreshed = [one for one in record.images if one.status == "built" and one.cache_bust == f"g{lock.date}"]
        self.tally["refreshed images"] += len(refreshed)
        self.tally["refreshes that failed"] += sum("the refresh of" in warning for warning in record.warnings)
        self.tally["untested images"] += sum(bool(result.untested) for result in record.images)
        self.tally["images in a pause"] += sum(bool(result.paused) for result in record.images)
        self.tally["held images"] += sum(bool(result.held and result.good) for result in record.images)
        return record

    def _judge_blame(self, result: Result, date: str, had_a_good_image: bool) -> None:
        """A package that a refresh met must cost neither a night nor an innocent commit."""
        begun = {hold.head for hold in result.held.values() if hold.since == date}
        if result.good and begun - self._bad_commits.keys():
            self._audit.broken.append(f"an innocent commit is held for {result.job_id}")
        if result.status == "rejected" and result.digest and had_a_good_image:
            causes = self._spoiling(self._project.engine.built[result.digest])
            if causes and not any("f" in generation for generation in causes) and not self._audit.paused:
                self._audit.broken.append(f"a refresh has cost {result.job_id} its night")

    # The upstream, the engine and the network.

    def _move_upstream(self) -> int:
        luck = self._dice.random()
        if self._bad_commits.get(commit_id("up", self._version)) == "gpu" and self._dice.random() < 0.5:
            return self._version  # so that an image which was tagged untested meets a GPU
        if luck < 0.3:  # a revert, so that an old image is wanted again
            self._version = max(1, self._newest_version - self._dice.randint(1, 4))
        elif luck < 0.85:
            self._version = self._new_commit()
        return self._version

    def _new_commit(self) -> int:
        self._newest_version += 1
        fault = self._bad_commits.get(commit_id("up", self._newest_version - 1))
        if self._dice.random() < (0.5 if fault else 0.15):  # a head that is broken often stays so
            self._bad_commits[commit_id("up", self._newest_version)] = fault or self._dice.choice(self._faults)
        return self._newest_version

    def _compiles(self, order: BuildOrder) -> bool:
        self._audit.build_begins(order)
        self.tally["builds"] += 1
        self._packages.setdefault(_downloads(order), self._package if order.cache_bust else "")
        self.world.sleep(self._dice.uniform(2, 25))
        self.world.check_alive()
        return self._bad_commits.get(order.build.inputs.sources["up"].commit) != "build"

    def _passes(self, order: CheckOrder, check: PlannedCheck) -> bool:
        self.world.sleep(self._dice.uniform(0.5, 5))
        built = self._project.engine.built[order.digest]
        self.tally["checks"] += 1
        if check.name == "gpu":
            if self._bad_commits.get(built.build.inputs.sources["up"].commit) == "gpu":
                self._audit.refuted.add(order.digest)
            return order.digest not in self._audit.refuted
        if check.name == "flaky" and order.digest not in self._flaked and self._dice.random() < 0.2:
            self._flaked.add(order.digest)  # so that its one retry passes
            return False
        # Only one of an image's checks sees a fault, so a pass of another must not count for it.
        fault = self._bad_commits.get(built.build.inputs.sources["up"].commit)
        is_last = check.name == ("flaky" if order.job.name == "app" else "works")
        if fault == check.name or (is_last and (fault == order.job.name or self._spoiling(built))):
            return False
        self._note_pass(order.digest, check.name)
        return True

    def _run_tests(self, digest: str, tests: Sequence[str]) -> dict[str, bool]:
        self.world.sleep(self._dice.uniform(0.5, 5))
        fault = self._fault_of(digest)
        if not tests and fault not in BROKEN_BY_COMMITS:
            self._note_pass(digest, "suite")
        return self._suite.run(fault, tests)

    def _fault_of(self, digest: str) -> str | None:
        return self._bad_commits.get(self._project.engine.built[digest].build.inputs.sources["up"].commit)

    def _note_pass(self, digest: str, check: str) -> None:
        self._passed[digest].add(check)
        image = self._project.config["images"][self._project.engine.built[digest].build.name]
        if self._passed[digest] >= image["checks"].keys() - {"gpu"}:
            self._audit.passed.add(digest)

    def _spoiling(self, order: BuildOrder) -> list[str]:
        """The generations, of an image or of its parent, whose packages break it."""
        orders = [order, *(self._project.engine.built[parent.digest] for parent in order.parents.values())]
        return [one.cache_bust for one in orders if self._packages[_downloads(one)] == order.build.name]

    def _network(self, method: str, repository: str, tag: str) -> None:
        """A write that is under way when its process is killed still lands."""
        contested = tag in CELLS or (method == "DELETE" and tag.startswith("sha256:"))
        slow = not self._calm and method in ("PUT", "DELETE") and self._dice.random() < (0.2 if contested else 0.02)
        self.world.sleep(self._dice.uniform(5, 90) if slow else self._dice.uniform(0.01, 0.3))
        if self._mirror_is_down and repository.startswith(MIRROR):
            raise TransientError("the mirror answered HTTP 503")
        if self._outage[0] <= self.world.seconds < self._outage[1] and not self._calm:
            self._disturbed = True
            self.tally["requests lost to outages"] += 1
            raise TransientError("the registry answered HTTP 503")


def _downloads(order: BuildOrder) -> tuple[str, str, str]:
    """Equal for builds that get their packages from the same cached layer."""
    return order.build.name, order.build.first_cell, order.cache_bust
