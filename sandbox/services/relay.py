"""An engine's BuildKit on a socket of its own, for buildx's `remote` and `docker-container` drivers."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from nightly.engine.containers import relaying
from sandbox.images import busybox
from sandbox.services.engine import Engine

_BUILDKIT_IMAGE = """\
FROM scratch
ADD root.tar /
COPY --chmod=755 buildctl buildkitd /bin/
ENTRYPOINT ["sh", "-c", "exec sleep 100000"]
"""


@contextmanager
def buildkit_socket(engine: Engine) -> Iterator[str]:
    """Yield an address for the `remote` driver."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/buildkit.sock")
        with _relaying(server, engine):
            yield f"unix://{folder}/buildkit.sock"


@contextmanager
def buildkit_image(engine: Engine, name: str) -> Iterator[None]:
    """Make an image for the `docker-container` driver. Debian packages no buildkitd, so it relays to the engine's."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        Path(folder, "root.tar").write_bytes(busybox.rootfs())
        Path(folder, "buildctl").write_text(f'#!/bin/sh\n[ "$1" != dial-stdio ] || exec nc 127.0.0.1 {port}\n')
        Path(folder, "buildkitd").write_text("#!/bin/sh\necho buildkitd github.com/moby/buildkit v0.0.0 relay\n")
        Path(folder, "Dockerfile").write_text(_BUILDKIT_IMAGE)
        engine.docker("buildx", "build", "--builder=default", "--provenance=false", "--push", f"--tag={name}", folder)
        with _relaying(server, engine):
            yield


def _relaying(server: socket.socket, engine: Engine) -> AbstractContextManager[None]:
    # The plugin itself, not `docker buildx`, so that there is one process to end.
    return relaying(server, [str(engine.buildx), "dial-stdio", "--builder", "default"], engine.env)
