"""The connection to the Docker engine, through the SDK."""

import atexit
import contextlib
import os
import re
import selectors
import socket
import subprocess
import tarfile
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import docker
import requests
from docker.errors import APIError, DockerException
from docker.types import DeviceRequest

from nightly.support import process, stop
from nightly.support.errors import CannotRun, NightlyError
from nightly.support.once import Once


@contextlib.contextmanager
def relaying(server: socket.socket, command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[None]:
    """Hands each connection to a bound socket to a process of its own. Those still running end with the block."""
    processes: list[subprocess.Popen[bytes]] = []
    ended = threading.Event()

    def accept() -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(server, selectors.EVENT_READ)
            while not ended.is_set():
                processes[:] = [child for child in processes if child.poll() is None]
                if selector.select(stop.TICK):
                    with contextlib.suppress(OSError), server.accept()[0] as connection:
                        processes.append(start(connection.fileno()))

    def start(end: int) -> subprocess.Popen[bytes]:
        # In a session of its own, so that Ctrl-C leaves the connection there for cleaning up.
        quiet = subprocess.DEVNULL
        return subprocess.Popen(command, stdin=end, stdout=end, stderr=quiet, env=env, start_new_session=True)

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


_CALL_TIMEOUT = 600
_relays: Once[str] = Once()


def connect(endpoint: str | None = None) -> Any:
    """Returns the SDK's low-level client of an engine, given as an address or as the name of a Docker context.

    The default is the engine that DOCKER_HOST or the current context names.
    """
    try:
        return stop.result(stop.spawn(lambda: _client_of(endpoint) if endpoint else _default_client()), 30)
    except (DockerException, TimeoutError):
        advice = f" at {endpoint}" if endpoint else "; start Docker, or set DOCKER_HOST"
        raise CannotRun(f"no Docker engine answers{advice}") from None


def _default_client() -> Any:
    if host := os.environ.get("DOCKER_HOST"):
        return _through_the_cli() if host.startswith("ssh://") else docker.from_env(timeout=_CALL_TIMEOUT).api
    # The SDK misses some contexts, and would then check images on another engine than the one that built them.
    _, said = process.capture(["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"])
    host = said.rpartition("\n")[2]
    return docker.APIClient(host, timeout=_CALL_TIMEOUT) if host.startswith("unix://") else _through_the_cli()


def _client_of(endpoint: str) -> Any:
    return _through_the_cli(f"--host={endpoint}" if "://" in endpoint else f"--context={endpoint}")


def _through_the_cli(*options: str) -> Any:
    """Reaches an engine by way of a local socket, with the same ssh client and certificates as `docker` uses."""

    def start_relay() -> str:
        stack = contextlib.ExitStack()
        atexit.register(stack.close)
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/docker.sock"
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(path)
        stack.enter_context(relaying(server, ["docker", *options, "system", "dial-stdio"]))
        return f"unix://{path}"

    return docker.APIClient(_relays(options, start_relay), timeout=_CALL_TIMEOUT)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns the SDK's errors into ones for the user."""
    try:
        yield
    except APIError as error:
        raise NightlyError(f"the Docker engine says: {error.explanation}") from None
    except (DockerException, requests.RequestException) as error:
        raise NightlyError(f"lost the Docker engine: {error}") from None


_NO_SUPPORT = re.compile(r"could not select device driver|GPU vendor|unresolvable CDI", re.IGNORECASE)


def missing_gpu_support() -> str | None:
    """Returns the engine's words if it has no GPU support. It starts an empty image, which fails either way."""
    api: Any = connect()
    image = f"nightly-doctor-{uuid.uuid4().hex[:8]}"
    with explained(), contextlib.ExitStack() as cleanup:
        api.import_image_from_data(bytes(tarfile.RECORDSIZE), repository=image)
        cleanup.callback(api.remove_image, image)
        gpus = [DeviceRequest(count=-1, capabilities=[["gpu"]])]
        host = api.create_host_config(network_mode="none", device_requests=gpus)
        container = api.create_container(image, ["/nothing"], host_config=host)
        cleanup.callback(api.remove_container, container, force=True)
        try:
            api.start(container)
        except APIError as error:
            return str(error.explanation) if _NO_SUPPORT.search(str(error.explanation)) else None
    return None
