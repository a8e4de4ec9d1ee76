"""A throw-away Docker engine: a process where the machine allows it, and else a container on the user's Docker."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import tempfile
from pathlib import Path
from typing import Self

from nightly.engine.containers import relaying
from sandbox.host import containers, debian
from sandbox.host.process import Daemon, SandboxError, run

_SUITES = {"26": "trixie", "28": "forky"}
# The machine's own Docker and containerd keep their sockets here; dockerd would find and use them.
_HIDE_RUN = 'for d in /run/docker /run/containerd; do mkdir -p $d && mount -t tmpfs tmpfs $d || exit; done; exec "$@"'
# With no bridge, dockerd deletes docker0, which the machine's own Docker needs. So it then gets one that leads nowhere.
_SPARE_DOCKER0 = """
bridge=none
if grep -q "^ *docker0:" /proc/net/dev; then
    bridge=$0
    ip link add "$bridge" type bridge && ip address add 203.0.113.1/24 dev "$bridge" || exit
fi
exec "$@" --bridge="$bridge"
"""
_UNCLIPPED_LOGS = {"BUILDKIT_STEP_LOG_MAX_SIZE": "-1", "BUILDKIT_STEP_LOG_MAX_SPEED": "-1"}
_SOCKET_PATH_LIMIT = 100


class Engine:
    """An engine that shares this machine's loopback. When it ends, so does all that it runs.

    It has the containerd image store, unless `classic_store` is set.
    """

    host: str
    """The value for DOCKER_HOST."""
    env: dict[str, str]
    """A whole environment in which `docker` and `docker buildx` reach this engine."""

    def __init__(self, folder: Path, classic_store: bool = False) -> None:
        self.folder = folder.resolve()
        self.buildx = self.folder / "config/cli-plugins/docker-buildx"
        self.cdi = self.folder / "cdi"  # for the files that describe devices; it hands out no others
        self._running = contextlib.ExitStack()
        self.name = containers.new_name()
        self._bridge = f"ns-{self.name[-8:]}"  # an interface's name has 15 characters at most
        self._socket = self.folder / "docker.sock"
        if len(os.fsencode(self._socket)) > _SOCKET_PATH_LIMIT:
            self._socket = Path(tempfile.gettempdir()) / f"{self.name}.sock"
        self.version = os.environ.get("SANDBOX_DOCKER") or "26"
        if self.version not in _SUITES:
            raise SandboxError(f"SANDBOX_DOCKER is {self.version!r}; choose {' or '.join(_SUITES)}")
        self._settings = {
            "exec-opts": ["native.cgroupdriver=cgroupfs"],  # systemd cannot see into the PID namespace
            "features": {"containerd-snapshotter": not classic_store, "cdi": True},
            "cdi-spec-dirs": [str(self.cdi)],
            **dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq", "userland-proxy"), False),
        }

    def __enter__(self) -> Self:
        self.host = f"unix://{self._socket}"
        self.cdi.mkdir(parents=True, exist_ok=True)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("DOCKER_", "BUILDX_"))}
        self.env |= {"DOCKER_HOST": self.host, "DOCKER_CONFIG": str(self.folder / "config")}
        if containers.why_needed():
            _link(self.buildx, containers.buildx())
        else:
            self._unpack()
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def docker(self, *args: str, check: bool = True) -> str:
        """Run the docker CLI on this engine, and return its standard output."""
        return run("docker", *args, env=self.env, check=check)

    def kill(self) -> None:
        """SIGKILL the engine and all that it runs. `wipe` brings it back."""
        self._running.close()

    def wipe(self) -> None:
        """Restart with no data at all; a prune would keep the blobs that the build history refers to."""
        self.kill()
        if not containers.why_needed():  # a container's data went with it
            shutil.rmtree(self.folder / "data")
        self._start()

    def _unpack(self) -> None:
        suite = _SUITES[self.version]
        docker = debian.unpacked("docker.io", "docker-cli", "docker-buildx", "containerd", suite=suite)
        runtime = debian.unpacked("runc", "tini")  # a later release's runc needs a later libc
        programs = self.folder / "bin"
        _link(self.buildx, next(docker.glob("usr/lib*/docker/cli-plugins/docker-buildx")))
        for program in (*docker.glob("usr/*bin/*"), *runtime.glob("usr/*bin/runc")):
            _link(programs / program.name, program)
        _link(programs / "docker-init", runtime / "usr/bin/tini-static")
        self.env["PATH"] = f"{programs}{os.pathsep}{os.environ.get('PATH', os.defpath)}"

    def _start(self) -> None:
        with contextlib.ExitStack() as stack:
            daemon = self._start_container(stack) if containers.why_needed() else self._start_process()
            stack.callback(daemon.stop)
            daemon.wait_until(self._answers)
            self._running = stack.pop_all()

    def _start_process(self) -> Daemon:
        """It has its own PID and mount namespaces, so the kernel removes all that it made."""
        places = {
            "hosts": [self.host],
            "data-root": str(self.folder / "data"),
            "pidfile": "/run/docker/docker.pid",
            "cgroup-parent": f"/{self.name}",
        }
        file = self.folder / "daemon.json"
        file.write_text(json.dumps(self._settings | places, indent=2))
        cgroups = f"find /sys/fs/cgroup/{self.name} /sys/fs/cgroup/*/{self.name} -depth -type d -delete 2>/dev/null"
        return Daemon(
            ["sh", "-c", _SPARE_DOCKER0, self._bridge, "dockerd", "--config-file", file],
            self.folder / "dockerd.log",
            env=self.env | _UNCLIPPED_LOGS,
            wrapper=[*containers.UNSHARE, "sh", "-c", _HIDE_RUN, "sh"],
            cleanup=f"{cgroups}; ip link delete {self._bridge} 2>/dev/null; rm -f {shlex.quote(str(self._socket))}",
        )

    def _start_container(self, stack: contextlib.ExitStack) -> Daemon:
        """Its socket is relayed through `docker exec`, so that only this user can reach it."""
        image = f"docker:{self.version}-dind"
        self._socket.unlink(missing_ok=True)
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(self._socket))
        self._socket.chmod(0o600)
        stack.callback(self._socket.unlink, missing_ok=True)
        dial = ["docker", "exec", "--interactive", self.name, "docker", "system", "dial-stdio"]
        stack.enter_context(relaying(server, dial, containers.ENV))
        variables = _UNCLIPPED_LOGS | {"SETTINGS": json.dumps(self._settings)}
        options = ["--privileged", "--volume=/var/lib/docker", f"--volume={self.cdi}:{self.cdi}:ro"]
        options += [f"--env={name}={value}" for name, value in variables.items()]
        script = f'echo "$SETTINGS" > /daemon.json\n{_SPARE_DOCKER0}'
        command = ["sh", "-c", script, self._bridge, "dockerd-entrypoint.sh", "dockerd", "--config-file=/daemon.json"]
        after = f"docker run --rm --network=host --cap-add=NET_ADMIN {image} ip link delete {self._bridge} 2>/dev/null"
        return containers.daemon(self.name, image, options, command, self.folder / "dockerd.log", after)

    def _answers(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(5)
            try:
                probe.connect(str(self._socket))
                probe.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
                return b" 200 " in probe.recv(64)
            except OSError:
                return False


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)
