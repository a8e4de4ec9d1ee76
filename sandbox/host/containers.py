"""The user's own Docker, on which the sandbox runs its parts where it cannot run them directly.

It only pulls a few images there, and starts and removes containers named `nightly-sandbox-...`.
"""

import contextlib
import functools
import json
import os
import secrets
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from sandbox.host import debian
from sandbox.host.process import Daemon, SandboxError, run

UNSHARE = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
ENV = dict(os.environ)
"""Leads to the user's Docker, even after a test has pointed this process at a throw-away engine."""


@functools.cache
def why_needed() -> str | None:
    """Say why this machine cannot run an engine directly, or return None if it can."""
    if debian.release() is None:
        return "this machine does not run Debian"
    if os.geteuid() != 0:
        return "that needs root"
    try:
        run(*UNSHARE, "true")
    except SandboxError:
        return "this machine does not allow new namespaces"
    return None


def docker(*arguments: str | Path) -> str:
    """Run the docker CLI on the user's engine, and return its standard output."""
    return run("docker", *arguments, env=ENV)


def buildx() -> Path:
    """Return the path of the user's buildx plugin. This also finds out whether Docker is running."""
    try:
        docker("version")
        plugins = json.loads(docker("info", "--format", "{{json .ClientInfo.Plugins}}")) or []
        return Path(next(plugin["Path"] for plugin in plugins if plugin["Name"] == "buildx"))
    except (SandboxError, StopIteration) as error:
        raise SandboxError(
            f"cannot start an engine directly ({why_needed()}), and found no running Docker with buildx: {error}"
        ) from error


def new_name() -> str:
    """Return a name that no other container or engine of the sandbox has."""
    return f"nightly-sandbox-{secrets.token_hex(4)}"


def daemon(
    name: str, image: str, options: Sequence[str], command: Sequence[str], log: Path, after: str = ":"
) -> Daemon:
    """Start a container that shares this machine's loopback, and that is removed however its owner ends."""
    _pull(image)
    words = ["docker", "run", f"--name={name}", "--network=host", *options, image, *command]
    return Daemon(words, log, env=ENV, cleanup=f"docker rm --force --volumes {shlex.quote(name)}; {after}")


def copied_out(image: str, path: str, script: str = "") -> Path:
    """Return a copy of a file that an image has, or that a shell script makes in it. It is kept in the cache."""
    copy = debian.CACHE / f"from-{image.replace('/', '-').replace(':', '-')}" / Path(path).name
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with _created(image, script) as name, tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
            docker("cp", "--follow-link", f"{name}:{path}", scratch)
            Path(scratch, copy.name).rename(copy)
    return copy


def export(image: str, script: str, archive: Path) -> None:
    """Run a shell script in an image, and write the files that result to a tar archive."""
    with _created(image, script) as name:
        docker("export", "--output", archive, name)


@contextlib.contextmanager
def _created(image: str, script: str) -> Iterator[str]:
    _pull(image)
    docker("create", f"--name={(name := new_name())}", "--network=host", image, "sh", "-ec", script)
    try:
        if script:
            docker("start", "--attach", name)
        yield name
    finally:
        docker("rm", "--force", "--volumes", name)


def _pull(image: str) -> None:
    if not docker("images", "--quiet", image).strip():
        print(f"sandbox: pulling {image}", file=sys.stderr)
        docker("pull", "--quiet", image)
