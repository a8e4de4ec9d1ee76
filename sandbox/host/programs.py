"""Programs that a few tests need, fetched if they are not on PATH."""

import shutil
import sys
from pathlib import Path

from filelock import FileLock

from sandbox.host import containers, debian
from sandbox.host.debian import CACHE
from sandbox.host.process import SandboxError, run

_IMAGES = {"cosign": "ghcr.io/sigstore/cosign/cosign:v3.0.4", "crane": "gcr.io/go-containerregistry/crane:latest"}


def find(name: str) -> Path:
    """Return the path of cosign or crane: from PATH, else from conda-forge, else out of its makers' image."""
    if found := shutil.which(name):
        return Path(found)
    if shutil.which("micromamba"):
        return from_conda(name) / name
    if sys.platform != "linux":
        raise SandboxError(f"this needs {name}; install it, or install micromamba, which then fetches it")
    return containers.copied_out(_IMAGES[name], f"/ko-app/{name}")


def from_conda(*packages: str) -> Path:
    """Return the folder that has the programs of these packages of conda-forge."""
    prefix = CACHE / f"conda-{packages[0].replace('=', '-')}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if not (prefix / "complete").exists():
            print(f"sandbox: fetching {', '.join(packages)} from conda-forge", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge", *packages)
            (prefix / "complete").touch()
    return prefix / "bin"


def git_lfs() -> Path:
    """Return the path of git-lfs: from PATH, or else Debian's build."""
    if found := shutil.which("git-lfs"):
        return Path(found)
    if debian.release():
        return debian.unpacked("git-lfs") / "usr/bin/git-lfs"
    if sys.platform != "linux":
        raise SandboxError("this needs git-lfs; install it")
    install = "apt-get update && apt-get download git-lfs && dpkg -x git-lfs*.deb /unpacked"
    return containers.copied_out("debian:bookworm-slim", "/unpacked/usr/bin/git-lfs", install)
