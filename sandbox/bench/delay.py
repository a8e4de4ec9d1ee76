"""A loopback TCP proxy that adds latency without limiting bandwidth."""

import contextlib
import queue
import socket
import socketserver
import threading
import time
from collections.abc import Iterator


@contextlib.contextmanager
def proxy(port: int, round_trip: float) -> Iterator[int]:
    """Yield a port that leads to `port`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            time.sleep(round_trip)  # the TCP handshake
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                outbound = threading.Thread(target=_carry, args=(self.request, upstream, round_trip / 2))
                outbound.start()
                _carry(upstream, self.request, round_trip / 2)
                outbound.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def _carry(source: socket.socket, sink: socket.socket, delay: float) -> None:
    in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                in_flight.put((time.monotonic() + delay, data))
        in_flight.put((time.monotonic() + delay, b""))

    threading.Thread(target=receive, daemon=True).start()
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            due, data = in_flight.get()
            time.sleep(max(0.0, due - time.monotonic()))
            if not data:
                sink.shutdown(socket.SHUT_WR)
                return
            sink.sendall(data)
