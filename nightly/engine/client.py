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
