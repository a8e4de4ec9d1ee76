"""Runs commands in images through the docker SDK. Files travel as archives, so the daemon may be remote."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import requests
from docker.errors import APIError, DockerException, NotFound
from docker.types import DeviceRequest

from nightly.engine.client import connect, explained
from nightly.engine.images import EngineImages
from nightly.support import stop
from nightly.support.errors import CannotRun
from nightly.support.secrets import Lines

OWNER_LABEL = "nightly.owner"
_OLD_DRIVER = re.compile(r"unsatisfied condition: ((?:cuda|driver)>=?[\d.]*\d)")
_NO_GPU = re.compile(r"could not select device driver|nvidia-container|CDI|GPU vendor", re.IGNORECASE)


@dataclass(frozen=True)
class Container:
    """A command to run in an image, with its files and limits."""

    image: str
    command: Sequence[str]
    timeout: float
    env: Mapping[str, str] = field(default_factory=dict)
    upload: Path | None = None  # a tar file, unpacked at /
    downloads: Mapping[str, Path] = field(default_factory=dict)  # folders in the container, to tar files
    gpu: str | None = None
    cpus: float | None = None
    low_priority: bool = False
    network: str = "default"


@dataclass(frozen=True)
class Exit:
    """How a container ended."""

    code: int | None  # None when it ran out of time
    out_of_memory: bool = False


class Containers:
    """Runs containers on one engine, by default the one that the environment names."""

    def __init__(self, owner: str, endpoint: str | None = None) -> None:
        """Connects, and removes the containers that a killed run of the same owner left."""
        # Two endpoints may lead to one engine, and must not take each other's containers for leftovers.
        self._owner = f"{owner} via {endpoint}" if endpoint else owner
        self._api = connect(endpoint)
        self._images = EngineImages(endpoint)
        with explained():
            described = self._api.version()
            self.version: str = described["Version"]
            self.platform = f"{described['Os']}/{described['Arch']}"
            for left in self._api.containers(all=True, filters={"label": f"{OWNER_LABEL}={self._owner}"}):
                self._remove(left["Id"])

    def _remove(self, container_id: str) -> None:
        with contextlib.suppress(DockerException, requests.RequestException):
            self._api.remove_container(container_id, force=True, v=True)

    def fetch(self, reference: str, login: Callable[[], Mapping[str, str]]) -> None:
        """Pulls an image named by digest only if it is missing, and one named by tag if a registry may have it."""
        if not (("sha256:" in reference or "/" not in reference) and self._images.id_of(reference)):
            self._images.pull(reference, login)

    def gpus(self, image: str) -> list[str]:
        """The indexes of the engine's GPUs. Only a container can tell, on a remote daemon."""
        output: list[str] = []
        self.run(Container(image, ["nvidia-smi", "-L"], 120, gpu="all"), output.append)
        if found := re.findall(r"^GPU (\d+):", "".join(output), re.MULTILINE):
            return found
        raise CannotRun("no GPU")

    def run(self, container: Container, log: Callable[[str], object]) -> Exit:
        """Runs a container to its end, hands its output to `log`, and removes it."""
        with explained():
            container_id = self._create(container)
            lines = Lines(log)
            try:
                code = stop.result(stop.spawn(lambda: self._start(container_id, container, lines)), container.timeout)
            except TimeoutError:
                code = None
                with contextlib.suppress(APIError):
                    self._api.kill(container_id)
            except BaseException:
                self._remove(container_id)
                raise
            try:
                lines.close()
                for folder, path in container.downloads.items():
                    self._download(container_id, folder, path)
                return Exit(code, self._api.inspect_container(container_id)["State"]["OOMKilled"])
            finally:
                self._remove(container_id)

    def _create(self, container: Container) -> str:
        stop.check()
        devices = {"count": -1} if container.gpu == "all" else {"device_ids": [container.gpu]}
        host = self._api.create_host_config(
            network_mode=container.network,
            shm_size="2g",  # NCCL and data loaders fail on Docker's 64 MB
            nano_cpus=int(min(container.cpus, self._api.info()["NCPU"]) * 1e9) if container.cpus else None,
            cpu_shares=2 if container.low_priority else None,
            device_requests=[DeviceRequest(capabilities=[["gpu"]], **devices)] if container.gpu else None,
        )
        # CUDA images ask for every GPU, and an engine whose default runtime is nvidia grants that.
        env = {**({} if container.gpu else {"NVIDIA_VISIBLE_DEVICES": "void"}), **container.env}
        created = self._api.create_container(
            container.image,
            entrypoint=list(container.command[:1]),
            command=list(container.command[1:]),
            environment=env,
            labels={OWNER_LABEL: self._owner},
            host_config=host,
        )
        return str(created["Id"])

    def _start(self, container_id: str, container: Container, lines: Lines) -> int:
        if container.upload:
            with container.upload.open("rb") as archive:
                self._api.put_archive(container_id, "/", archive)
        output = self._api.attach(container_id, stream=True)
        try:
            self._api.start(container_id)
        except APIError as error:
            if container.gpu and (needed := _OLD_DRIVER.search(str(error.explanation))):
                raise CannotRun(f"the NVIDIA driver is too old for this image, which needs {needed[1]}") from None
            if container.gpu and _NO_GPU.search(str(error.explanation)):
                raise CannotRun(f"no GPU ({error.explanation})") from None
            if re.search("executable file not found|no such file", str(error.explanation)):
                lines.feed(f"{container.command[0]}: not found in the image\n".encode())
                return 127
            raise
        for chunk in output:
            lines.feed(chunk)
        return int(self._api.wait(container_id)["StatusCode"])

    def _download(self, container_id: str, folder: str, path: Path) -> None:
        with contextlib.suppress(NotFound):
            chunks, _ = self._api.get_archive(container_id, folder)
            with path.open("wb") as file:
                for chunk in chunks:
                    stop.check()
                    file.write(chunk)
