"""What runs in a container, and how it ends. These need no SDK, which is slow to import."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Container:
    """A command to run in an image, with its files and limits."""

    image: str
    command: Sequence[str]
    timeout: float
    env: Mapping[str, str] = field(default_factory=dict)
    upload: Path | None = None  # a tar file, unpacked at /
    secrets: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # files for /run/secrets
    downloads: Mapping[str, Path] = field(default_factory=dict)  # folders in the container, to tar files
    volumes: Sequence[str] = ()  # as `ContainerEngine.volumes` yields them
    gpus: Sequence[str] = ()  # indexes, UUIDs, or `all`
    cpus: float | None = None
    low_priority: bool = False
    network: str = "default"


@dataclass(frozen=True)
class Exit:
    """How a command ended."""

    code: int | None  # None when it ran out of time
    out_of_memory: bool = False
    node: int | None = None  # the first of several that failed


class ContainerEngine(Protocol):
    """What runs commands in images."""

    platform: str  # its own, such as linux/amd64

    def fetch(self, reference: str, login: Callable[[], Mapping[str, str]]) -> None:
        """Makes sure that the engine has the image."""

    def missing_gpu_support(self, count: int) -> str | None:
        """The engine's words if it cannot hand out that many GPUs."""

    def gpus(self, image: str) -> list[str]:
        """The indexes of the engine's GPUs, as a container of this image sees them."""

    def volumes(self, image: str, upload: Path, downloads: Mapping[str, Path]) -> AbstractContextManager[list[str]]:
        """Keeps folders for several containers: filled from one tar file, and in the end written to one each."""

    def run(self, container: Container, log: Callable[[str], object]) -> Exit:
        """Runs a container to its end, and removes it."""
