"""Commands, and daemons that cannot outlive their owner."""

import contextlib
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

# Runs its arguments until they end or standard input closes. The kernel closes that pipe however the owner
# dies, so no signal handler is needed.
_LIFELINE = 'exec 3<&0; "$@" </dev/null & child=$!; (read -r _ <&3; kill -KILL $child) & wait $child'


class SandboxError(Exception):
    """The sandbox cannot do what was asked; the message says why."""


def run(*command: str | Path, env: Mapping[str, str] | None = None, cwd: Path | None = None, check: bool = True) -> str:
    """Return a command's standard output."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, env=env, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError as error:
        raise SandboxError(f"cannot run {words[0]}: {error}") from error
    if check and done.returncode:
        raise SandboxError(f"{shlex.join(words)} exited with {done.returncode}:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout


def free_port(memo: Path) -> int:
    """A loopback port; the one noted in `memo` if it is free, so that a reopened sandbox keeps its addresses."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", int(memo.read_text())))
        except (OSError, ValueError):
            probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
    memo.write_text(str(port))
    return port


def listening(port: int) -> bool:
    """Say whether something accepts connections on this loopback port."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Daemon:
    """A background process. `wrapper` is a command to run it under; `cleanup` is shell that runs after it ends."""

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path,
        *,
        env: Mapping[str, str] | None = None,
        wrapper: Sequence[str] = (),
        cleanup: str = ":",
    ) -> None:
        self._log = log
        guarded = [*wrapper, "sh", "-c", _LIFELINE, "sh", *map(str, command)]
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                ["sh", "-c", f'"$@"; {cleanup}; kill -KILL 0', "sh", *guarded],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                bufsize=0,
                start_new_session=True,  # gives `kill 0` a group of its own, and keeps Ctrl-C for the owner
            )

    def wait_until(self, ready: Callable[[], bool], seconds: float = 90) -> None:
        """Wait until `ready` is true. If the process ends first or time runs out, raise with the end of its log."""
        deadline = time.monotonic() + seconds
        while not ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                tail = self._log.read_text(errors="replace")[-2000:]
                raise SandboxError(f"a part of the sandbox did not start; the end of {self._log}:\n{tail}")
            time.sleep(0.03)

    def stop(self) -> None:
        """Kill it and wait until it is gone."""
        lifeline = self._process.stdin
        if lifeline and not lifeline.closed:
            # A forked copy of the owner may hold the pipe open, so closing alone is not enough.
            with contextlib.suppress(BrokenPipeError), lifeline:
                lifeline.write(b"\n")
        self._process.wait()
