"""What all lanes have in common: the task that they get, and the tar files in which its files travel."""

import io
import tarfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from nightly.config.model import Check
from nightly.engine.containers import Exit
from nightly.plan.model import Job
from nightly.support.errors import CannotRun, Cause, NightlyError
from nightly.support.files import unpack

CHECKS = "/checks"
_TESTS = "/nightly-tests"
_TEST_IDS = f"{_TESTS}/ids.txt"
_PLUGIN = Path(__file__).with_name("pytest_plugin.py")
_LEAST_KILLED = 124  # from here on, exit codes mean a time limit, a missing program or a signal


@dataclass(frozen=True)
class CheckOrder:
    """One job's image, to be put through that job's checks and benchmarks."""

    job: Job
    digest: str
    baseline: Callable[[str], str | None]  # gives the image that the benchmark of that name is compared with
    on_step: Callable[[str], None]
    last_good: str | None = None  # the digest of the image that tests are compared with
    log_prefix: str = ""  # tells its logs from those of the job's other images in this run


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
    tests: Sequence[str] = ()  # the only ones that it should run
    is_probe: bool = False  # it does not wait for room in a quota

    @property
    def folders(self) -> list[str]:
        """The folders in the container that we fill."""
        return [*([CHECKS] if self.files else []), *([_TESTS] if self.spec.fails_on_new else []), *self.caches]

    @property
    def variables(self) -> dict[str, str]:
        """Those that are the same on every node."""
        return {"NIGHTLY_TESTS": _TEST_IDS, **self.spec.env} if self.tests else dict(self.spec.env)

    @property
    def passing_codes(self) -> list[int]:
        """The exit codes at which the other nodes go on. A suite with known failures never ends with 0."""
        return sorted({0, *self.spec.ok_exit_codes, *range(_LEAST_KILLED if self.spec.fails_on_new else 0)})


# Runs a task's next round, and leaves its $NIGHTLY_OUT in the folder. No round follows one that has failed.
RunRound = Callable[[Path], Exit]


class Lane(Protocol):
    """Where checks run: a Docker engine, Kubernetes or Slurm."""

    def require(self, spec: Check, platform: str) -> None:
        """Raises CannotRun if it is plain without an image that the check cannot run here."""

    def allocate(self, task: Task) -> AbstractContextManager[RunRound]:
        """Waits for the nodes and GPUs, which all the rounds then share. The caches are copied in and out once."""


class ShellLane(Lane, Protocol):
    """A lane in which a person can take a check's place."""

    def interact(self, task: Task, command: Sequence[str]) -> int:
        """Runs a command on this terminal, on one node, with all that the check has. Its caches are not kept."""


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


def tar_with_folders(path: Path, folders: Sequence[str]) -> tarfile.TarFile:
    """Starts an archive with folders that anyone may write, since the image's user may be anyone."""
    archive = tarfile.open(path, "w")  # noqa: SIM115
    for folder in folders:
        member = tarfile.TarInfo(folder.strip("/"))
        member.type, member.mode = tarfile.DIRTYPE, 0o777
        archive.addfile(member)
    return archive


def add_files(archive: tarfile.TarFile, task: Task) -> None:
    """Adds a check's `files`, and what tells it which tests to run. All may read them."""

    def readable(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.mode |= 0o055 if member.mode & 0o100 else 0o044
        return member

    for entry in sorted(task.files.iterdir()) if task.files else ():
        archive.add(entry, f"{CHECKS.strip('/')}/{entry.name}", filter=readable)
    if task.spec.fails_on_new:
        ids = "".join(f"{test}\n" for test in task.tests).encode()
        for path, content in ((f"{_TESTS}/nightly_tests.py", _PLUGIN.read_bytes()), (_TEST_IDS, ids)):
            member = tarfile.TarInfo(path.strip("/"))
            member.size, member.mtime = len(content), 1  # GNU tar warns of a time of 0
            archive.addfile(member, io.BytesIO(content))


def unpack_out(download: Path, out: Path) -> None:
    """Puts what a check left in $NIGHTLY_OUT into a folder."""
    if download.exists():
        try:
            with tarfile.open(download) as archive:
                unpack(archive, out)
        except tarfile.TarError as error:
            raise NightlyError(f"cannot read $NIGHTLY_OUT: {error}") from None
