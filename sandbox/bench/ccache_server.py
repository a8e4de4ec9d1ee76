"""A server for ccache's HTTP remote storage, held in memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Server(ThreadingHTTPServer):
    request_queue_size = 256  # ccache gives up on a connection after 100 ms


@contextmanager
def serve() -> Iterator[str]:
    """Yield the value for CCACHE_REMOTE_STORAGE."""
    entries: dict[str, bytes] = {}

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            entry = entries.get(self.path, b"")
            self._answer(HTTPStatus.OK if entry else HTTPStatus.NOT_FOUND, entry)

        do_HEAD = do_GET

        def do_PUT(self) -> None:
            entries[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self._answer(HTTPStatus.CREATED, b"")

        def _answer(self, status: HTTPStatus, body: bytes) -> None:
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
