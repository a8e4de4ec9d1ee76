"""What checking an image is asked for, and what it needs of an engine."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from nightly.plan.model import Job
from nightly.records.record import CheckResult, JobId

if TYPE_CHECKING:
    from nightly.engine.containers import Container, Exit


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


class ContainerEngine(Protocol):
    """What runs commands in images."""

    platform: str  # its own, such as linux/amd64

    def fetch(self, reference: str, login: Callable[[], Mapping[str, str]]) -> None:
        """Makes sure that the engine has the image."""

    def missing_gpu_support(self) -> str | None:
        """The engine's words if it cannot hand out a GPU."""

    def gpus(self, image: str) -> list[str]:
        """The indexes of the engine's GPUs, as a container of this image sees them."""

    def volumes(self, image: str, upload: Path, downloads: Mapping[str, Path]) -> AbstractContextManager[list[str]]:
        """Keeps folders for several containers: filled from one tar file, and in the end written to one each."""

    def run(self, container: "Container", log: Callable[[str], object]) -> "Exit":
        """Runs a container to its end, and removes it."""
