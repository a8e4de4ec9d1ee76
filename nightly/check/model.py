"""What checking an image is asked for, and what it needs of a lane."""

import tarfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from nightly.check.files import CHECKS
from nightly.config.model import Check
from nightly.engine.model import Exit
from nightly.plan.model import Job
from nightly.records.record import CheckResult, JobId
from nightly.support.errors import CannotRun, Cause


@dataclass(frozen=True)
class CheckOrder:
    """One job's image, to be put through that job's checks and benchmarks."""

    job: Job
    digest: str
    baseline: Callable[[str], str | None]  # gives the image that the benchmark of that name is compared with
    on_step: Callable[[str], None]


class Checks(Protocol):
    """What gives images their verdicts."""

    def prepare(self, jobs: list[Job], digests: Mapping[JobId, str | None]) -> None:
        """Gets ready for these jobs, given the images that exist already, and raises if a check could not run."""

    def start(self, order: CheckOrder) -> list[Future[list[CheckResult]]]:
        """Starts the job's checks and benchmarks. Each, in the job's order, gets a verdict for each platform."""


@dataclass(frozen=True)
class Task:
    """One try of a check or a benchmark, as a lane gets it."""

    name: str  # the same in any run that makes this very try
    spec: Check
    images: Sequence[str]  # the one of each round, in turn; a check has one round
    platform: str
    log: Callable[[str], None]
    on_wait: Callable[[str], None] = lambda reason: None
    on_start: Callable[[], None] = lambda: None
    files: Path | None = None
    secrets: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    caches: Sequence[str] = ()  # folders in the container
    restore_caches: Callable[[tarfile.TarFile], None] = lambda archive: None
    merge_caches: Callable[[Mapping[str, Path]], None] = lambda downloads: None  # given a tar file of each
    is_probe: bool = False  # it does not wait for room in a quota

    @property
    def folders(self) -> list[str]:
        """The folders in the container that we fill."""
        return [*([CHECKS] if self.files else []), *self.caches]


# Runs a task's next round, and leaves its $NIGHTLY_OUT in the folder. No round follows one that has failed.
RunRound = Callable[[Path], Exit]


class Lane(Protocol):
    """Where checks run: a Docker engine, Kubernetes or Slurm."""

    def require(self, spec: Check, platform: str) -> None:
        """Raises CannotRun if it is plain without an image that the check cannot run here."""

    def allocate(self, task: Task) -> AbstractContextManager[RunRound]:
        """Waits for the nodes and GPUs, which all the rounds then share. The caches are copied in and out once."""


class CommandFailed(Exception):
    """The command ran, and did not pass."""

    def __init__(self, reason: str, exit_code: int | None, cause: Cause | None = None) -> None:
        super().__init__(reason)
        self.exit_code, self.cause = exit_code, cause


class ClusterFault(CannotRun):
    """The cluster lost a job, which says nothing about the image. Another try may work."""


class PullFailed(ClusterFault):
    """A node could not pull the image."""

    def __init__(self, image: str, said: str, mend: str = "") -> None:
        super().__init__(f"cannot pull {image}: {said}" + (f"; {mend}" if mend else ""))
        self.image, self.said = image, said


def node_variables(nodes: int, node: int, leader: str) -> dict[str, str]:
    """What tells a check on which node it runs, and where node 0 is."""
    return {"NIGHTLY_NODES": str(nodes), "NIGHTLY_NODE": str(node), "NIGHTLY_LEADER": leader}
