"""Child processes that end at their deadline, or when the run is told to stop."""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from nightly.support import stop
from nightly.support.errors import NightlyError

Sink = Callable[[bytes], object]


def follow(process: "subprocess.Popen[bytes]", timeout: float, sinks: Mapping[IO[bytes] | None, Sink]) -> int:
    """Feeds a process's pipes to their sinks until it ends. It must lead its own process group."""
    deadline = time.monotonic() + timeout
    try:
        with selectors.DefaultSelector() as selector:
            for pipe, sink in sinks.items():
                if pipe:
                    selector.register(pipe, selectors.EVENT_READ, sink)
            while selector.get_map() or process.poll() is None:
                stop.check()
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
            if pipe:
                pipe.close()


def _end(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(2)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def stream(command: Sequence[str], sink: Sink, timeout: float, env: Mapping[str, str] | None = None) -> int:
    """Runs a command and hands its output, both streams in one, to the sink as it comes."""
    stop.check()
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise NightlyError(f"{command[0]} is not on PATH; install it, or under cron set PATH") from None
    return follow(process, timeout, {process.stdout: sink})


def capture(command: Sequence[str], timeout: float = 60, env: Mapping[str, str] | None = None) -> tuple[int, str]:
    """Runs a short command and returns its exit code and output. Running out of time is exit code 124."""
    chunks: list[bytes] = []
    try:
        code = stream(command, chunks.append, timeout, env)
    except TimeoutError:
        return 124, f"{' '.join(command[:3])} gave no answer in {timeout:.0f} s"
    return code, b"".join(chunks).decode(errors="replace").strip()
