"""A Docker engine: a private one where the machine allows it, else the user's."""

import json
import os
import secrets
import shlex
import shutil
import socket
import tempfile
from pathlib import Path
from typing import Self

from sandbox import debian
from sandbox.process import Daemon, SandboxError, run

_SUITES = {"26": "trixie", "28": "forky"}
_UNSHARE = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
# The machine's own Docker and containerd keep their sockets here; dockerd would find and use them.
_HIDE_RUN = 'for d in /run/docker /run/containerd; do mkdir -p $d && mount -t tmpfs tmpfs $d || exit; done; exec "$@"'
_SOCKET_PATH_LIMIT = 100


class Engine:
    """A private engine has its own PID and mount namespaces: when it ends, the kernel removes all that it made."""

    host: str
    """The value for DOCKER_HOST."""
    env: dict[str, str]
    """A whole environment in which `docker` and `docker buildx` reach this engine."""
    private: bool

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._daemon: Daemon | None = None
        self._name = f"nightly-sandbox-{secrets.token_hex(4)}"
        self._socket = self.folder / "docker.sock"
        if len(os.fsencode(self._socket)) > _SOCKET_PATH_LIMIT:
            self._socket = Path(tempfile.gettempdir()) / f"{self._name}.sock"

    def __enter__(self) -> Self:
        obstacle = _obstacle()
        self.private = obstacle is None
        if obstacle:
            self._borrow(obstacle)
        else:
            self._prepare()
            self._start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._daemon:
            self._daemon.stop()

    def docker(self, *args: str, check: bool = True) -> str:
        """Run the docker CLI on this engine, and return its standard output."""
        return run("docker", *args, env=self.env, check=check)

    def kill(self) -> None:
        """SIGKILL the engine and all that it runs. `wipe` brings it back."""
        if not self._daemon:
            raise SandboxError("this engine was not started by the sandbox, which will neither stop nor wipe it")
        self._daemon.stop()

    def wipe(self) -> None:
        """Restart with no data at all; a prune would keep the blobs that the build history refers to."""
        self.kill()
        shutil.rmtree(self.folder / "data")
        self._start()

    def _borrow(self, obstacle: str) -> None:
        self.env = dict(os.environ)
        try:
            self.docker("version")
            self.docker("buildx", "version")
            self.host = self.docker("context", "inspect", "--format", "{{.Endpoints.docker.Host}}").strip()
        except SandboxError as error:
            raise SandboxError(
                f"cannot start a private engine ({obstacle}), and found no running Docker with buildx: {error}"
            ) from error
        self.env["DOCKER_HOST"] = self.host

    def _prepare(self) -> None:
        version = os.environ.get("SANDBOX_DOCKER") or "26"
        if version not in _SUITES:
            raise SandboxError(f"SANDBOX_DOCKER is {version!r}; choose {' or '.join(_SUITES)}")
        docker = debian.unpacked("docker.io", "docker-cli", "docker-buildx", "containerd", suite=_SUITES[version])
        runtime = debian.unpacked("runc", "tini")  # a later release's runc needs a later libc
        programs, plugins = self.folder / "bin", self.folder / "config/cli-plugins"
        _link(plugins / "docker-buildx", next(docker.glob("usr/lib*/docker/cli-plugins/docker-buildx")))
        for program in (*docker.glob("usr/*bin/*"), *runtime.glob("usr/*bin/runc")):
            _link(programs / program.name, program)
        _link(programs / "docker-init", runtime / "usr/bin/tini-static")
        self.host = f"unix://{self._socket}"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("DOCKER_", "BUILDX_"))}
        self.env |= {
            "PATH": f"{programs}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "DOCKER_HOST": self.host,
            "DOCKER_CONFIG": str(plugins.parent),
        }

    def _start(self) -> None:
        settings = {
            "hosts": [self.host],
            "data-root": str(self.folder / "data"),
            "pidfile": "/run/docker/docker.pid",
            "cgroup-parent": f"/{self._name}",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],  # systemd cannot see into the PID namespace
            "features": {"containerd-snapshotter": True},
            "bridge": "none",
            **dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq", "userland-proxy"), False),
        }
        file = self.folder / "daemon.json"
        file.write_text(json.dumps(settings, indent=2))
        cgroups = f"find /sys/fs/cgroup/{self._name} /sys/fs/cgroup/*/{self._name} -depth -type d -delete 2>/dev/null"
        self._daemon = Daemon(
            ["dockerd", "--config-file", file],
            self.folder / "dockerd.log",
            env=self.env | {"BUILDKIT_STEP_LOG_MAX_SIZE": "-1", "BUILDKIT_STEP_LOG_MAX_SPEED": "-1"},
            wrapper=[*_UNSHARE, "sh", "-c", _HIDE_RUN, "sh"],
            cleanup=f"{cgroups}; rm -f {shlex.quote(str(self._socket))}",
        )
        self._daemon.wait_until(self._answers)

    def _answers(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(5)
            try:
                probe.connect(str(self._socket))
                probe.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
                return b" 200 " in probe.recv(64)
            except OSError:
                return False


def _obstacle() -> str | None:
    """Why this machine cannot run a private engine, if it cannot."""
    if debian.release() is None:
        return "this machine does not run Debian"
    if os.geteuid() != 0:
        return "that needs root"
    try:
        run(*_UNSHARE, "true")
    except SandboxError:
        return "this machine does not allow new namespaces"
    return None


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)
