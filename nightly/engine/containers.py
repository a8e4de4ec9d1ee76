"""Runs commands in images through the docker SDK. Files travel as archives, so the daemon may be remote."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import docker
import requests
from docker.errors import APIError, DockerException, ImageNotFound, NotFound
from docker.types import DeviceRequest
from docker.utils import parse_repository_tag

from nightly.support import stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.log import Lines
from nightly.support.retry import retrying

OWNER_LABEL = "nightly.owner"
PULL_TIMEOUT = 3600
_CALL_TIMEOUT = 600
_NO_GPU = re.compile(r"could not select device driver|nvidia-container|CDI|GPU vendor", re.IGNORECASE)
_PULL_REFUSED = re.compile(r"not found|unknown:|manifest unknown|denied|unauthorized|no basic auth|no space", re.I)


class CannotRun(NightlyError):
    """This machine lacks what the command needs: an engine, a GPU, or the image's platform."""


@dataclass(frozen=True)
class Run:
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
    code: int | None  # None when it ran out of time
    out_of_memory: bool = False


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except APIError as error:
        raise NightlyError(f"the Docker engine says: {error.explanation}") from None
    except (DockerException, requests.RequestException) as error:
        raise NightlyError(f"lost the Docker engine: {error}") from None


class Containers:
    def __init__(self, owner: str) -> None:
        """Connects, and removes the containers that a killed run of the same owner left."""
        self._owner = owner
        try:
            self._api: Any = stop.result(stop.spawn(lambda: docker.from_env(timeout=_CALL_TIMEOUT).api), 30)
        except (DockerException, TimeoutError):
            raise CannotRun("no Docker engine answers; start Docker, or set DOCKER_HOST") from None
        with _explained():
            self.version: str = self._api.version()["Version"]
            for container in self._api.containers(all=True, filters={"label": f"{OWNER_LABEL}={owner}"}):
                self._remove(container["Id"])

    def _remove(self, container: str) -> None:
        with contextlib.suppress(DockerException, requests.RequestException):
            self._api.remove_container(container, force=True, v=True)

    def has(self, reference: str) -> bool:
        with _explained():
            try:
                return bool(self._api.inspect_image(reference))
            except ImageNotFound:
                return False

    def forget(self, reference: str) -> None:
        """Drops the engine's copy of an image, unless a container uses it."""
        with contextlib.suppress(DockerException, requests.RequestException):
            self._api.remove_image(reference)

    def pull(self, reference: str, login: Mapping[str, str]) -> None:
        def once() -> None:
            try:
                events = self._api.pull(*parse_repository_tag(reference), stream=True, decode=True, auth_config=login)
                error = next((event["error"] for event in events if "error" in event), None)
            except APIError as failure:
                error = str(failure.explanation)
            if error and re.search(r"no match(ing manifest)? for", error):
                raise CannotRun(f"this engine cannot run the image's platform: {error}")
            if error:
                raise (NightlyError if _PULL_REFUSED.search(error) else TransientError)(
                    f"cannot pull {reference}: {error}"
                )

        with _explained():
            try:
                stop.result(stop.spawn(lambda: retrying(once)), PULL_TIMEOUT)
            except TimeoutError:
                raise NightlyError(f"pulling {reference} did not finish in {PULL_TIMEOUT} s") from None

    def gpus(self, image: str) -> list[str]:
        """The indexes of the engine's GPUs. Only a container can tell, on a remote daemon."""
        output: list[str] = []
        self.run(Run(image, ["nvidia-smi", "-L"], 120, gpu="all"), output.append)
        if found := re.findall(r"^GPU (\d+):", "".join(output), re.MULTILINE):
            return found
        raise CannotRun("no GPU")

    def run(self, run: Run, log: Callable[[str], object]) -> Exit:
        with _explained():
            container = self._create(run)
            lines = Lines(log)
            try:
                code = stop.result(stop.spawn(lambda: self._start(container, run, lines)), run.timeout)
            except TimeoutError:
                code = None
                with contextlib.suppress(APIError):
                    self._api.kill(container)
            except BaseException:
                self._remove(container)
                raise
            try:
                lines.close()
                for folder, path in run.downloads.items():
                    self._download(container, folder, path)
                return Exit(code, self._api.inspect_container(container)["State"]["OOMKilled"])
            finally:
                self._remove(container)

    def _create(self, run: Run) -> str:
        stop.check()
        devices = {"count": -1} if run.gpu == "all" else {"device_ids": [run.gpu]}
        host = self._api.create_host_config(
            network_mode=run.network,
            shm_size="2g",  # NCCL and data loaders fail on Docker's 64 MB
            nano_cpus=int(min(run.cpus, self._api.info()["NCPU"]) * 1e9) if run.cpus else None,
            cpu_shares=2 if run.low_priority else None,
            device_requests=[DeviceRequest(capabilities=[["gpu"]], **devices)] if run.gpu else None,
        )
        # CUDA images ask for every GPU, and an engine whose default runtime is nvidia grants that.
        env = {**({} if run.gpu else {"NVIDIA_VISIBLE_DEVICES": "void"}), **run.env}
        created = self._api.create_container(
            run.image,
            entrypoint=list(run.command[:1]),
            command=list(run.command[1:]),
            environment=env,
            labels={OWNER_LABEL: self._owner},
            host_config=host,
        )
        return str(created["Id"])

    def _start(self, container: str, run: Run, lines: Lines) -> int:
        if run.upload:
            with run.upload.open("rb") as archive:
                self._api.put_archive(container, "/", archive)
        output = self._api.attach(container, stream=True)
        try:
            self._api.start(container)
        except APIError as error:
            if run.gpu and _NO_GPU.search(str(error.explanation)):
                raise CannotRun(f"no GPU ({error.explanation})") from None
            if re.search("executable file not found|no such file", str(error.explanation)):
                lines.feed(f"{run.command[0]}: not found in the image\n".encode())
                return 127
            raise
        for chunk in output:
            lines.feed(chunk)
        return int(self._api.wait(container)["StatusCode"])

    def _download(self, container: str, folder: str, path: Path) -> None:
        with contextlib.suppress(NotFound):
            chunks, _ = self._api.get_archive(container, folder)
            with path.open("wb") as file:
                for chunk in chunks:
                    stop.check()
                    file.write(chunk)
