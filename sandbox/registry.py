"""A real registry (distribution) on loopback."""

import gzip
import hashlib
import json
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests

from sandbox import conda, debian
from sandbox.process import Daemon, SandboxError, free_port, listening

_OCI = "application/vnd.oci.image"


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    """Yield the registry's host and port. Its content stays in `folder`."""
    program = _program()
    folder.mkdir(parents=True, exist_ok=True)
    port = free_port(folder / "port")
    settings = {
        "version": "0.1",
        "log": {"level": "warn"},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}, "delete": {"enabled": True}},
        "http": {"addr": f"127.0.0.1:{port}", "secret": "sandbox"},
    }
    (folder / "config.yml").write_text(json.dumps(settings))
    env = {name: value for name, value in os.environ.items() if not name.startswith("REGISTRY_")}
    daemon = Daemon([program, "serve", folder / "config.yml"], folder / "registry.log", env=env)
    try:
        daemon.wait_until(lambda: listening(port))
        yield f"127.0.0.1:{port}"
    finally:
        daemon.stop()


@contextmanager
def crane(folder: Path) -> Iterator[str]:
    """Yield the host and port of crane's registry, a second implementation. Its content is in memory."""
    folder.mkdir(parents=True, exist_ok=True)
    port = free_port(folder / "port")
    daemon = Daemon([conda.program("crane"), "registry", "serve", f"--address=127.0.0.1:{port}"], folder / "crane.log")
    try:
        daemon.wait_until(lambda: listening(port))
        yield f"127.0.0.1:{port}"
    finally:
        daemon.stop()


def _program() -> str | Path:
    if debian.release():
        return debian.unpacked("docker-registry") / "usr/bin/docker-registry"
    if found := shutil.which("docker-registry") or shutil.which("registry"):
        return found
    raise SandboxError("no registry program on PATH: install docker-registry (also packaged as docker-distribution)")


def push(registry: str, name: str, rootfs: bytes) -> str:
    """Push a tar archive as a one-layer image, past the engine, which stays empty. Return the full reference."""
    repository, _, tag = name.partition(":")
    tag = tag or "latest"
    api = f"http://{registry}/v2/{repository}"
    machine = platform.machine()
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine),
        "config": {"Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"], "Cmd": ["sh"]},
        "rootfs": {"type": "layers", "diff_ids": [_digest(rootfs)]},
        "history": [{"created_by": "sandbox"}],
    }
    with requests.Session() as http:
        http.trust_env = False  # no proxy for loopback

        def upload(kind: str, data: bytes) -> dict[str, Any]:
            started = http.post(f"{api}/blobs/uploads/")
            started.raise_for_status()
            http.put(started.headers["Location"], params={"digest": _digest(data)}, data=data).raise_for_status()
            return {"mediaType": f"{_OCI}.{kind}", "digest": _digest(data), "size": len(data)}

        kind = f"{_OCI}.manifest.v1+json"
        manifest = {
            "schemaVersion": 2,
            "mediaType": kind,
            "config": upload("config.v1+json", json.dumps(config).encode()),
            "layers": [upload("layer.v1.tar+gzip", gzip.compress(rootfs, compresslevel=1, mtime=0))],
        }
        http.put(f"{api}/manifests/{tag}", json=manifest, headers={"Content-Type": kind}).raise_for_status()
    return f"{registry}/{repository}:{tag}"


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
