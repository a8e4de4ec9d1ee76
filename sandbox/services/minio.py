"""A real S3 server on loopback."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import requests

from sandbox.host import programs
from sandbox.host.process import Daemon, free_port, listening

USER, PASSWORD, BUCKET = "sandbox", "sandbox-password", "objects"


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    """Yields the host and port of a MinIO that has one empty bucket."""
    (folder / "data" / BUCKET).mkdir(parents=True)
    port = free_port(folder / "port")
    env = {"PATH": os.defpath, "MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    command = [programs.from_conda("minio-server") / "minio", "server", f"--address=127.0.0.1:{port}", folder / "data"]
    daemon = Daemon(list(map(str, command)), folder / "log", env=env)
    try:
        health = f"http://127.0.0.1:{port}/minio/health/cluster"
        daemon.wait_until(lambda: listening(port) and requests.get(health, timeout=10).ok)
        yield f"127.0.0.1:{port}"
    finally:
        daemon.stop()
