"""A real registry (distribution) on loopback."""

import gzip
import hashlib
import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests

from sandbox.host import containers, debian, programs
from sandbox.host.process import Daemon, free_port, listening, run

_IMAGE = "registry:2"
_OCI = "application/vnd.oci.image"


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    """Yield the registry's host and port. Its content stays in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    port = free_port(folder / "port")
    settings = {
        "version": "0.1",
        "log": {"level": "warn"},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}, "delete": {"enabled": True}},
        "http": {"addr": f"127.0.0.1:{port}", "secret": "sandbox"},
    }
    (folder / "config.yml").write_text(json.dumps(settings))
    command, log = ["serve", str(folder / "config.yml")], folder / "registry.log"
    if containers.why_needed():
        daemon = containers.daemon(containers.new_name(), _IMAGE, _container_options(folder), command, log)
    else:
        daemon = Daemon([_program(), *command], log, env=_environment())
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
    daemon = Daemon([programs.find("crane"), "registry", "serve", f"--address=127.0.0.1:{port}"], folder / "crane.log")
    try:
        daemon.wait_until(lambda: listening(port))
        yield f"127.0.0.1:{port}"
    finally:
        daemon.stop()


def collect_garbage(folder: Path) -> None:
    """Run the registry's garbage collection on the content in `folder`. Nothing may be pushed meanwhile."""
    command = ["garbage-collect", str(folder / "config.yml")]
    if containers.why_needed():
        containers.docker("run", "--rm", "--network=none", *_container_options(folder), _IMAGE, *command)
    else:
        run(_program(), *command, env=_environment())


def _program() -> Path:
    return debian.unpacked("docker-registry") / "usr/bin/docker-registry"


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("REGISTRY_")}


def _container_options(folder: Path) -> list[str]:
    """The container writes to the same folder as the process would, as this user."""
    user = f"--user={os.getuid()}:{os.getgid()}"
    return [user, f"--volume={folder}:{folder}", "--security-opt=label=disable", "--entrypoint=registry"]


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
