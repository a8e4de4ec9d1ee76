"""Asks the engine whether it can hand out GPUs at all, without pulling an image."""

import contextlib
import re
import tarfile
import uuid
from typing import Any

from docker.errors import APIError
from docker.types import DeviceRequest

from nightly.engine.client import connect, explained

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
