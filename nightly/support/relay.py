"""Serves a socket with a command, such as `docker system dial-stdio`, that talks on its standard input and output."""

import contextlib
import selectors
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence

from nightly.support import stop


@contextlib.contextmanager
def relaying(server: socket.socket, command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[None]:
    """Hands each connection to a bound socket to a process of its own. Those still running end with the block."""
    processes: list[subprocess.Popen[bytes]] = []
    ended = threading.Event()

    def accept() -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(server, selectors.EVENT_READ)
            while not ended.is_set():
                processes[:] = [process for process in processes if process.poll() is None]
                if selector.select(stop.TICK):
                    with contextlib.suppress(OSError), server.accept()[0] as connection:
                        processes.append(start(connection.fileno()))

    def start(end: int) -> subprocess.Popen[bytes]:
        # In a session of its own, so that Ctrl-C leaves the connection there for cleaning up.
        quiet = subprocess.DEVNULL
        return subprocess.Popen(command, stdin=end, stdout=end, stderr=quiet, env=env, start_new_session=True)

    server.listen()
    thread = threading.Thread(target=accept, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        for process in processes:
            process.kill()
            process.wait()
