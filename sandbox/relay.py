"""An engine's BuildKit on a socket of its own, which is what buildx's `remote` driver connects to."""

import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sandbox.engine import Engine


@contextmanager
def buildkit_socket(engine: Engine) -> Iterator[str]:
    """Yield the address. Each connection is handed to a `docker buildx dial-stdio`."""
    dialers: list[subprocess.Popen[bytes]] = []
    # The plugin itself, not `docker buildx`, so that there is one process to end.
    plugins = engine.folder / "config/cli-plugins"
    buildx = [str(plugins / "docker-buildx")] if engine.private else ["docker", "buildx"]

    def accept(server: socket.socket) -> None:
        while True:
            try:
                connection, _ = server.accept()
            except OSError:
                return
            with connection:
                end = connection.fileno()
                command = [*buildx, "dial-stdio", "--builder", "default"]
                dialers.append(
                    subprocess.Popen(command, stdin=end, stdout=end, stderr=subprocess.DEVNULL, env=engine.env)
                )

    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/buildkit.sock")
        server.listen()
        thread = threading.Thread(target=accept, args=(server,), daemon=True)
        thread.start()
        try:
            yield f"unix://{folder}/buildkit.sock"
        finally:
            server.shutdown(socket.SHUT_RDWR)
            thread.join()
            for dialer in dialers:
                dialer.terminate()
                dialer.wait()
