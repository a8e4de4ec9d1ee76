"""The connection to the Docker engine, through the SDK."""

import atexit
import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator
from typing import Any

import docker
import requests
from docker.errors import APIError, DockerException

from nightly.support import process, stop
from nightly.support.errors import NightlyError
from nightly.support.failures import CannotRun
from nightly.support.once import Memo
from nightly.support.relay import relaying

_CALL_TIMEOUT = 600
_relays: Memo[str] = Memo()


def connect() -> Any:
    """Returns the SDK's low-level client of the engine that DOCKER_HOST or the current Docker context names."""
    try:
        return stop.result(stop.spawn(_client), 30)
    except (DockerException, TimeoutError):
        raise CannotRun("no Docker engine answers; start Docker, or set DOCKER_HOST") from None


def _client() -> Any:
    if host := os.environ.get("DOCKER_HOST"):
        if not host.startswith("ssh://"):
            return docker.from_env(timeout=_CALL_TIMEOUT).api
    else:
        # The SDK misses some contexts, and would then check images on another engine than the one that built them.
        _, said = process.capture(["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"])
        host = said.rpartition("\n")[2]
    address = host if host.startswith("unix://") else _relays(host, _relay_through_the_cli)
    return docker.APIClient(address, timeout=_CALL_TIMEOUT)


def _relay_through_the_cli() -> str:
    """Returns a local socket that leads to the engine, with the same ssh client and settings as `docker` uses."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/docker.sock"
    server = stack.enter_context(socket.socket(socket.AF_UNIX))
    server.bind(path)
    stack.enter_context(relaying(server, ["docker", "system", "dial-stdio"]))
    return f"unix://{path}"


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns the SDK's errors into ones for the user."""
    try:
        yield
    except APIError as error:
        raise NightlyError(f"the Docker engine says: {error.explanation}") from None
    except (DockerException, requests.RequestException) as error:
        raise NightlyError(f"lost the Docker engine: {error}") from None
