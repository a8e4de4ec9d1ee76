"""Connects to a Docker engine through the SDK, and runs commands in images there.

Files travel as archives, so the engine may be on another machine.
"""

import atexit
import contextlib
import os
import posixpath
import re
import socket
import subprocess
import tarfile
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import docker
import requests
from docker.errors import APIError, DockerException, NotFound
from docker.utils import parse_repository_tag

from nightly.engine import gpus
from nightly.support import process, stop, web
from nightly.support.errors import CannotRun, NightlyError, TransientError
from nightly.support.files import tar_of
from nightly.support.retry import retrying
from nightly.support.secrets import Lines
from nightly.support.stop import Once

OWNER_LABEL = "nightly.owner"
RUN_VARIABLE = "NIGHTLY_RUN"  # in a shell, the command of the step or check
_CALL_TIMEOUT = 600
_PULL_TIMEOUT = 3600
# The engine reports its faults only in words.
_PULL_REFUSED = re.compile(r"not found|unknown:|manifest unknown|denied|unauthorized|no basic auth|no space", re.I)
_NO_PROGRAM = re.compile(r"exec: .*(executable file not found|no such file)")

_relays: Once[str] = Once()


@dataclass(frozen=True)
class Container:
    """A command to run in an image, with its files and limits."""

    image: str
    command: Sequence[str]
    timeout: float
    env: Mapping[str, str] = field(default_factory=dict)
    upload: Path | None = None  # a tar file, unpacked at /
    secrets: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # files, by paths from /run/secrets
    downloads: Mapping[str, Path] = field(default_factory=dict)  # folders in the container, to tar files
    volumes: Sequence[str] = ()  # as `Containers.volumes` yields them
    tmpfs: Sequence[str] = ()  # empty folders in memory
    gpus: Sequence[str] = ()  # devices, as `Gpus.devices` gives them
    cpus: float | None = None
    low_priority: bool = False
    network: str = "default"


@dataclass(frozen=True)
class Exit:
    """How a command ended."""

    code: int | None  # None when it ran out of time
    out_of_memory: bool = False
    node: int = 0  # the first that failed
    other_codes: tuple[int, ...] = ()  # those of the nodes after node 0, if none has failed

    @property
    def codes(self) -> tuple[int, ...]:
        """The code of each node, for a command that has run to its end on all."""
        return self.code or 0, *self.other_codes

    @property
    def was_killed(self) -> bool:
        """Whether it ran out of time or memory, and so may have left files half written."""
        return self.code is None or self.out_of_memory


def connect(endpoint: str | None = None) -> Any:
    """Returns the SDK's low-level client of an engine, given as an address or as the name of a Docker context.

    The default is the engine that DOCKER_HOST or the current context names.
    """
    try:
        return stop.result(stop.spawn(lambda: _client(endpoint)), 30)
    except (DockerException, TimeoutError):
        advice = f" at {endpoint}" if endpoint else "; start Docker, or set DOCKER_HOST"
        raise CannotRun(f"no Docker engine answers{advice}") from None


def _client(endpoint: str | None) -> Any:
    options = []
    host = os.environ.get("DOCKER_HOST")
    if endpoint:
        options = [f"--host={endpoint}" if "://" in endpoint else f"--context={endpoint}"]
    elif not host:
        # The SDK misses some contexts, and would then check images on another engine than the one that built them.
        _, said = process.capture(["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"])
        host = said.rpartition("\n")[2]
        if host.startswith("unix://"):
            return docker.APIClient(host, timeout=_CALL_TIMEOUT)
    elif not host.startswith("ssh://"):
        return docker.from_env(timeout=_CALL_TIMEOUT).api
    return docker.APIClient(_relays(endpoint, lambda: _start_relay(options)), timeout=_CALL_TIMEOUT)


def _start_relay(options: list[str]) -> str:
    """Gives a local socket that leads to an engine through `docker`, and so with its ssh client and certificates."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/docker.sock"
    server = stack.enter_context(socket.socket(socket.AF_UNIX))
    server.bind(path)
    stack.enter_context(relaying(server, ["docker", *options, "system", "dial-stdio"]))
    return f"unix://{path}"


@contextlib.contextmanager
def relaying(server: socket.socket, command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[None]:
    """Hands each connection to a bound socket to a process of its own. Those still running end with the block."""
    processes: list[subprocess.Popen[bytes]] = []
    ended = threading.Event()

    def accept() -> None:
        while not ended.is_set():
            processes[:] = [child for child in processes if child.poll() is None]
            with contextlib.suppress(OSError), server.accept()[0] as connection:
                end, quiet = connection.fileno(), subprocess.DEVNULL
                # In a session of its own, so that Ctrl-C leaves the connection there for cleaning up.
                child = subprocess.Popen(command, stdin=end, stdout=end, stderr=quiet, env=env, start_new_session=True)
                processes.append(child)

    server.settimeout(stop.TICK)  # so that `accept` sees the end
    server.listen()
    thread = threading.Thread(target=accept, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        for child in processes:
            child.kill()
            child.wait()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns the SDK's errors into ones for the user."""
    try:
        yield
    except APIError as error:
        raise NightlyError(f"the Docker engine says: {error.explanation}") from None
    except (DockerException, requests.RequestException) as error:
        raise NightlyError(f"lost the Docker engine: {error}") from None


def inspect_image(api: Any, reference: str) -> dict[str, Any]:
    """The engine's description of an image, which is empty if it does not have that image."""
    with explained(), contextlib.suppress(NotFound):
        return dict(api.inspect_image(reference))
    return {}


def file_system_of(image_id: str) -> Iterator[bytes]:
    """Yields an image's files as one tar archive, from a container that is never started."""
    with explained():
        api = connect()
        container = api.create_container(image_id, entrypoint=["none"], network_disabled=True)["Id"]
        try:
            yield from api.export(container)
        finally:
            _remove(api, container)


def _remove(api: Any, container_id: str) -> None:
    with contextlib.suppress(DockerException, requests.RequestException):
        api.remove_container(container_id, force=True, v=True)


class Containers:
    """Runs containers on one engine, by default the one that the environment names."""

    def __init__(self, owner: str, endpoint: str | None = None) -> None:
        """Connects, and removes the containers that a killed run of the same owner left."""
        # Two endpoints may lead to one engine, and must not take each other's containers for leftovers.
        self._owner = f"{owner} via {endpoint}" if endpoint else owner
        self._api = connect(endpoint)
        with explained():
            described = self._api.version()
            self.version: str = described["Version"]
            self.platform = f"{described['Os']}/{described['Arch']}"
            self.gpus = gpus.Gpus(self._refusal, is_local=self._api.info()["Name"] == socket.gethostname())
            for left in self._api.containers(all=True, filters={"label": f"{OWNER_LABEL}={self._owner}"}):
                _remove(self._api, left["Id"])

    def fetch(self, reference: str, login: Callable[[], Mapping[str, str]]) -> None:
        """Pulls an image named by digest only if it is missing, and one named by tag if a registry may have it."""
        cannot_be_stale = "sha256:" in reference or "/" not in reference
        if cannot_be_stale and inspect_image(self._api, reference):
            return
        with explained():
            pulling = stop.spawn(lambda: retrying(lambda: self._pull(reference, login())))
            try:
                stop.result(pulling, _PULL_TIMEOUT)
            except TimeoutError:
                raise NightlyError(f"pulling {reference} did not finish in {_PULL_TIMEOUT} s") from None

    def _pull(self, reference: str, login: Mapping[str, str]) -> None:
        try:
            events = self._api.pull(*parse_repository_tag(reference), stream=True, decode=True, auth_config=login)
            error = next((event["error"] for event in events if "error" in event), None)
        except APIError as failure:
            error = str(failure.explanation)
        if not error:
            return
        if re.search(r"no match(ing manifest)? for", error):
            raise CannotRun(f"this engine cannot run the image's platform: {error}")
        message = f"cannot pull {reference}: {error}"
        if "rate limit" in error:
            raise TransientError(message, may_last=web.THROTTLE_LASTS)
        # GHCR's throttle and ECR's expired login read like refusals, but pass.
        if _PULL_REFUSED.search(error) and not re.search("403 Forbidden|expired", error):
            raise NightlyError(message)
        raise TransientError(message)

    def _refusal(self, device: str) -> str | None:
        """The engine's words if it cannot hand out a device. It starts an empty image, which fails either way."""
        api, image = self._api, f"nightly-probe-{uuid.uuid4().hex[:8]}"
        with explained(), contextlib.ExitStack() as cleanup:
            api.import_image_from_data(bytes(tarfile.RECORDSIZE), repository=image)
            cleanup.callback(api.remove_image, image)
            container_id = self._create(Container(image, ["/nothing"], 0, gpus=[device], network="none"))
            cleanup.callback(_remove, api, container_id)
            try:
                api.start(container_id)
            except APIError as error:
                if gpus.REFUSED.search(str(error.explanation)):
                    return " ".join(str(error.explanation).split())
        return None

    def run(self, container: Container, log: Callable[[str], object]) -> Exit:
        """Runs a container to its end, hands its output to `log`, and removes it."""
        with explained():
            container_id = self._create(container)
            try:
                lines = Lines(log)
                running = stop.spawn(lambda: self._start(container_id, container, lines))
                try:
                    code = stop.result(running, container.timeout)
                except TimeoutError:
                    code = None
                    with contextlib.suppress(APIError):
                        self._api.kill(container_id)
                lines.close()
                self._download(container_id, container.downloads)
                return Exit(code, out_of_memory=self._api.inspect_container(container_id)["State"]["OOMKilled"])
            finally:
                _remove(self._api, container_id)

    def interact(self, container: Container) -> int:
        """Runs a container on this terminal for as long as it takes, removes it, and gives its exit code."""
        with explained():
            container_id = self._create(container, is_interactive=True)
            try:
                self._fill(container_id, container)
                return process.interact(["docker", "start", "--attach", "--interactive", container_id])
            finally:
                _remove(self._api, container_id)

    @contextlib.contextmanager
    def volumes(self, image: str, upload: Path, downloads: Mapping[str, Path]) -> Iterator[list[str]]:
        """Yields a volume for each of the folders, filled from `upload`. They are downloaded if the block ends well."""
        with explained():
            # It never starts. Volumes can be reached only through a container, and go when it is removed.
            labels = {OWNER_LABEL: self._owner}
            created = self._api.create_container(image, entrypoint=["none"], volumes=list(downloads), labels=labels)
            holder = created["Id"]
        try:
            with explained(), upload.open("rb") as archive:
                self._api.put_archive(holder, "/", archive)
                mounts = self._api.inspect_container(holder)["Mounts"]
            yield [f"{one['Name']}:{one['Destination']}:nocopy" for one in mounts if one["Destination"] in downloads]
            with explained():
                self._download(holder, downloads)
        finally:
            _remove(self._api, holder)

    def _create(self, container: Container, *, is_interactive: bool = False) -> str:
        stop.check()
        host = self._api.create_host_config(
            network_mode=container.network,
            binds=list(container.volumes),
            tmpfs=dict.fromkeys(container.tmpfs, "exec"),
            auto_remove=is_interactive,  # no later run would remove it after a kill
            shm_size="2g",  # NCCL and data loaders fail on Docker's 64 MB
            nano_cpus=int(min(container.cpus, self._api.info()["NCPU"]) * 1e9) if container.cpus else None,
            cpu_shares=2 if container.low_priority else None,
            device_requests=[gpus.device_request(container.gpus)] if container.gpus else None,
        )
        created = self._api.create_container(
            container.image,
            entrypoint=list(container.command[:1]),
            command=list(container.command[1:]),
            environment={**gpus.device_variables(container.gpus), **container.env},
            labels={OWNER_LABEL: self._owner},
            host_config=host,
            stdin_open=is_interactive,
            tty=is_interactive and process.has_terminal(),
        )
        return str(created["Id"])

    def _fill(self, container_id: str, container: Container) -> None:
        if container.upload:
            with container.upload.open("rb") as archive:
                self._api.put_archive(container_id, "/", archive)
        if container.secrets:
            secrets = {posixpath.join("/run/secrets", name)[1:]: value for name, value in container.secrets.items()}
            self._api.put_archive(container_id, "/", tar_of(secrets, 0o444))  # the image's user may be anyone

    def _start(self, container_id: str, container: Container, lines: Lines) -> int:
        self._fill(container_id, container)
        output = self._api.attach(container_id, stream=True)
        try:
            self._api.start(container_id)
        except APIError as error:
            # Any other fault is the check's failure too, and no reason to skip it: its GPUs were there a moment ago.
            if _NO_PROGRAM.search(str(error.explanation)):
                lines.feed(f"{container.command[0]}: not found in the image\n".encode())
                return 127
            raise
        for chunk in output:
            lines.feed(chunk)
        return int(self._api.wait(container_id)["StatusCode"])

    def _download(self, container_id: str, downloads: Mapping[str, Path]) -> None:
        for folder, path in downloads.items():
            with contextlib.suppress(NotFound):
                chunks, _ = self._api.get_archive(container_id, folder)
                with path.open("wb") as file:
                    for chunk in chunks:
                        stop.check()
                        file.write(chunk)
