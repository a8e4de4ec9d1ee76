"""A private network, with mounts and processes of its own, in which a cluster runs. It needs root."""

import contextlib
import ctypes
import os
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from sandbox.host import containers
from sandbox.host.process import Daemon, SandboxError, run

_NETWORK = 0x40000000  # CLONE_NEWNET


class Namespace:
    """When it ends, the kernel ends all that runs in it."""

    def __init__(self, folder: Path, env: Mapping[str, str], cleanup: str = ":") -> None:
        self.folder, self.env, self._cleanup = folder, dict(env), cleanup
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if why := containers.why_needed():
            raise SandboxError(f"a test cluster needs root on Debian: {why}")
        self.folder.mkdir(parents=True, exist_ok=True)
        pid, ready = self.folder / "pid", self.folder / "ready"
        note_pid = ["sh", "-c", 'echo $$ >"$0"; exec "$@"', str(pid)]
        inside = 'mount -t tmpfs -o mode=755 none /run && ip link set lo up && touch "$0" && exec sleep infinity'
        wrapper = [*note_pid, *containers.UNSHARE, "--net", "--uts", "--ipc"]
        self._holder = Daemon(["sh", "-c", inside, ready], self.folder / "log", wrapper=wrapper, cleanup=self._cleanup)
        self._stack.callback(self._holder.stop)
        self._holder.wait_until(ready.exists)
        self._links = Path("/proc", pid.read_text().strip(), "ns")
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def in_network(self) -> list[str]:
        """The start of a command line that runs a program in this network, and otherwise as usual."""
        return ["nsenter", f"--net={self._links}/net"]

    @property
    def inside(self) -> list[str]:
        """The start of a command line that runs a program wholly inside."""
        others = {"mount": "mnt", "uts": "uts", "ipc": "ipc", "pid": "pid_for_children"}
        return [*self.in_network, *(f"--{flag}={self._links}/{link}" for flag, link in others.items())]

    def sh(self, script: str) -> str:
        """Runs a script in the folder, and returns its output."""
        return run(*self.inside, "sh", "-ec", f'cd "$0"\n{script}', self.folder, env=self.env)

    def start(self, name: str, command: str) -> None:
        """Starts a daemon in the folder. Its output goes to NAME.log, and its process id inside to NAME.pid."""
        self.sh(f"setsid {command} </dev/null >{name}.log 2>&1 & echo $! >{name}.pid")

    def wait_until(self, script: str) -> None:
        """Waits until a script succeeds."""

        def succeeds() -> bool:
            with contextlib.suppress(SandboxError):
                self.sh(f"({script}) >>log 2>&1 || {{ sleep 0.3; false; }}")
                return True
            return False

        self._holder.wait_until(succeeds, 300)

    def let_in(self, address: str) -> None:
        """Makes a service on the machine's loopback, given as HOST:PORT, answer inside on the same port."""
        port = int(address.rpartition(":")[2])
        with ThreadPoolExecutor(1) as thread:  # only this thread changes its network, and it ends here
            server = thread.submit(self._listen, port).result()
        self._stack.callback(server.close)
        self._stack.callback(server.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=_forward, args=[server, port], daemon=True).start()

    def _listen(self, port: int) -> socket.socket:
        with (self._links / "net").open() as network:
            if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), _NETWORK):
                raise SandboxError(f"cannot enter the cluster's network: {os.strerror(ctypes.get_errno())}")
        return socket.create_server(("", port))


def _forward(server: socket.socket, port: int) -> None:
    def copy(source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def serve(inner: socket.socket) -> None:
        with contextlib.suppress(OSError), inner, socket.create_connection(("127.0.0.1", port)) as outer:
            answers = threading.Thread(target=copy, args=[outer, inner], daemon=True)
            answers.start()
            copy(inner, outer)
            answers.join()

    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=serve, args=[server.accept()[0]], daemon=True).start()
