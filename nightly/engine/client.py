"""The connection to the Docker engine, through the SDK."""

import contextlib
from collections.abc import Iterator
from typing import Any

import docker
import requests
from docker.errors import APIError, DockerException

from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.failures import CannotRun

_CALL_TIMEOUT = 600


def connect() -> Any:
    """The SDK's low-level client of the engine that the environment names."""
    try:
        return stop.result(stop.spawn(lambda: docker.from_env(timeout=_CALL_TIMEOUT).api), 30)
    except (DockerException, TimeoutError):
        raise CannotRun("no Docker engine answers; start Docker, or set DOCKER_HOST") from None


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns the SDK's errors into ones for the user."""
    try:
        yield
    except APIError as error:
        raise NightlyError(f"the Docker engine says: {error.explanation}") from None
    except (DockerException, requests.RequestException) as error:
        raise NightlyError(f"lost the Docker engine: {error}") from None
