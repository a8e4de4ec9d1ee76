"""Child processes that end at their deadline, or when the run is told to stop."""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple

from nightly.support import stop
from nightly.support.errors import CannotRun

Sink = Callable[[bytes], object]
TIMED_OUT = 124


def follow(
    process: "subprocess.Popen[bytes]",
    timeout: float,
    sinks: Mapping[IO[bytes], Sink],
    watch: Callable[[], None] = lambda: None,
) -> int:
    """Feeds a process's pipes to their sinks until it ends, or `watch` raises. It must lead its own process group."""
    deadline = time.monotonic() + timeout
    try:
        with selectors.DefaultSelector() as selector:
            for pipe, sink in sinks.items():
                selector.register(pipe, selectors.EVENT_READ, sink)
            while selector.get_map() or process.poll() is None:
                stop.check()
                watch()
                if time.monotonic() > deadline:
                    raise TimeoutError
                ready = selector.select(stop.TICK if selector.get_map() else 0.001)
                if not ready and process.poll() is not None and not selector.select(0):
                    break  # a daemon that it left behind, such as ssh's, holds the pipes
                for key, _ in ready:
                    if chunk := os.read(key.fd, 1 << 16):
                        key.data(chunk)
                    else:
                        selector.unregister(key.fileobj)
        return process.wait()
    finally:
        _end(process)
        for pipe in sinks:
            pipe.close()


def _end(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(2)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def stream(
    command: Sequence[str],
    sink: Sink,
    timeout: float,
    env: Mapping[str, str] | None = None,
    watch: Callable[[], None] = lambda: None,
) -> int:
    """Runs a command and hands its output, both streams in one, to the sink as it comes."""
    process = _start(command, env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert process.stdout
    return follow(process, timeout, {process.stdout: sink}, watch)


def capture(command: Sequence[str], timeout: float = 60, env: Mapping[str, str] | None = None) -> tuple[int, str]:
    """Runs a short command and returns its exit code and output. Running out of time is TIMED_OUT."""
    chunks: list[bytes] = []
    try:
        code = stream(command, chunks.append, timeout, env)
    except TimeoutError:
        return TIMED_OUT, f"{' '.join(command[:3])} gave no answer in {timeout:.0f} s"
    return code, b"".join(chunks).decode(errors="replace").strip()


class Done(NamedTuple):
    """How a command ended, and what it wrote."""

    code: int
    out: bytes
    err: str

    @property
    def complaint(self) -> str:
        """The last line of its errors."""
        return self.err.rpartition("\n")[2] or f"exit code {self.code}"


def run(
    command: Sequence[str],
    *,
    stdin: bytes | IO[bytes] = b"",
    stdout: IO[bytes] | None = None,
    timeout: float = 120,
    env: Mapping[str, str] | None = None,
) -> Done:
    """Runs a command that takes an input, or whose output is data. Running out of time is TIMED_OUT."""
    source, data = (subprocess.PIPE, stdin) if isinstance(stdin, bytes) else (stdin, None)
    process = _start(command, env, stdin=source, stdout=stdout or subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        out, err = stop.result(stop.spawn(lambda: process.communicate(data)), timeout)
    except TimeoutError:
        return Done(TIMED_OUT, b"", f"{command[0]} gave no answer in {timeout:.0f} s")
    finally:
        _end(process)
    return Done(process.returncode, out or b"", err.decode(errors="replace").strip())


def has_terminal() -> bool:
    """Whether a person types the input and reads the output."""
    return os.isatty(0) and os.isatty(1)


def interact(
    command: Sequence[str], env: Mapping[str, str] | None = None, watch: Callable[[], None] = lambda: None
) -> int:
    """Runs a command on our own input and output until it ends, or `watch` raises, and gives its exit code."""
    with subprocess.Popen(command, env=env) as process:
        try:
            while process.poll() is None:
                stop.sleep(stop.TICK)
                watch()
        finally:
            process.kill()
    return process.returncode


def _start(command: Sequence[str], env: Mapping[str, str] | None, **streams: Any) -> "subprocess.Popen[bytes]":
    stop.check()
    try:
        return subprocess.Popen(command, env=env, start_new_session=True, **streams)
    except FileNotFoundError:
        raise CannotRun(f"{command[0]} is not on PATH; install it, or under cron set PATH") from None
