"""Hands one check's or benchmark's command to its lane, with its files, secrets and caches, and judges how it ended."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from nightly.cache.kernels import KernelCaches
from nightly.check import sbatch
from nightly.check.cluster import ClusterLane
from nightly.check.kubernetes import Kubernetes
from nightly.check.model import ClusterFault, CommandFailed, Lane, Task
from nightly.check.slurm import Slurm
from nightly.config.model import Config
from nightly.engine.containers import Exit
from nightly.plan.model import Job, PlannedCheck
from nightly.plan.tree import Snapshots
from nightly.records.store import Store
from nightly.support import stop
from nightly.support.secrets import redact
from nightly.support.state import State
from nightly.support.stop import Once
from nightly.support.text import duration, fingerprint

# Runs the next round, given the folder for $NIGHTLY_OUT. It raises CommandFailed unless the command passes.
RunCommand = Callable[[Path], Exit]
T = TypeVar("T")

_PAUSES_AFTER_FAULTS = (3, 15)  # seconds; a cluster's third fault means that the check cannot run


def cluster_lane(config: Config, name: str, store: Store, state: State) -> ClusterLane | None:
    """The lane of that name, unless it is a local one."""
    lane = config.lane(name)
    if lane.kubernetes:
        return ClusterLane(Kubernetes(lane.kubernetes), config, state, in_registry=store.in_registry)
    if lane.slurm:
        return ClusterLane(Slurm(lane.slurm, state, store.project), config, state, in_registry=store.in_registry)
    return None


class Commands:
    """Runs the commands of one run's checks and benchmarks."""

    def __init__(self, config: Config, store: Store, state: State, snapshots: Snapshots) -> None:
        self._config, self._store, self._snapshots = config, store, snapshots
        self.state = state
        self.kernel_caches = KernelCaches(config, store, state, snapshots.folder)
        self._clusters: Once[ClusterLane | None] = Once()

    def cluster_of(self, check: PlannedCheck) -> ClusterLane | None:
        """The check's lane, if that is on a cluster."""
        name = check.spec.lane
        return self._clusters(name, lambda: cluster_lane(self._config, name, self._store, self.state))

    def prepare(self, check: PlannedCheck) -> None:
        """Reads the check's secrets and its lane's template, and copies its files, so later edits do not reach it."""
        self.cluster_of(check)
        if slurm := self._config.lane(check.spec.lane).slurm:
            sbatch.Options(slurm.options).refuse_conflicts(check.spec.lane, check.spec.nodes)
        for name in check.spec.secrets:
            self._config.build.read_secret(name)
        if check.files:
            self._snapshots.of(check.files)

    def task(self, job: Job, check: PlannedCheck, platform: str, log: Callable[[str], None]) -> Task:
        """The check as a task that has no rounds yet."""
        return Task(
            name=fingerprint([self._store.project, self._store.scope, check.name, check.definition, platform]),
            spec=check.spec,
            images=(),
            platform=platform,
            log=log,
            files=self._snapshots.of(check.files) if check.files else None,
            secrets={name: self._config.build.read_secret(name) for name in check.spec.secrets},
            caches=self.kernel_caches.paths(check),
            restore_caches=functools.partial(self.kernel_caches.restore, job, check),
            merge_caches=functools.partial(self.kernel_caches.merge, job, check),
        )


@contextlib.contextmanager
def allocated(lane: Lane, task: Task, images: Sequence[str]) -> Iterator[RunCommand]:
    """Yields what runs the task's command in each of these images in turn, on the same nodes and GPUs."""
    failure = None
    name = fingerprint([task.name, images, *task.tests], 16)
    with lane.allocate(replace(task, name=name, images=images)) as run_round:
        try:
            yield lambda out: _passing(task, run_round(out))
        except CommandFailed as error:  # what it compiled is worth keeping all the same
            failure = error
    if failure:
        raise failure


def past_cluster_faults(one_try: Callable[[], T], task: Task) -> T:
    """Tries again when the cluster has lost the job."""
    for pause in _PAUSES_AFTER_FAULTS:
        try:
            return one_try()
        except ClusterFault as error:
            task.log(redact(f"nightly: the cluster's fault ({error}); trying again\n"))
            task.on_wait(redact(f"trying again, since {error}"))
            stop.sleep(pause)
    return one_try()


def _passing(task: Task, ended: Exit) -> Exit:
    spec = task.spec
    where = f" on node {ended.node}" if spec.nodes > 1 else ""
    if ended.code is None:
        advice = "raise its `timeout` if it needs longer"
        raise CommandFailed(f"stopped after {duration(spec.timeout)}; {advice}", None, "timeout")
    if ended.code in (0, *spec.ok_exit_codes):
        return ended
    if ended.out_of_memory:
        advice = "give its lane fewer `slots`, or on a cluster more memory"
        raise CommandFailed(f"killed for lack of memory{where}; {advice}", ended.code, "memory")
    if ended.code in task.passing_codes:
        return ended
    raise CommandFailed(f"exit code {ended.code}{where}", ended.code)
