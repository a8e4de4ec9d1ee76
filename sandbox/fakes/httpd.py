"""A loopback HTTP server made of one function."""

import contextlib
import json
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_TLS_HELLO = b"\x16"


@dataclass(frozen=True)
class Request:
    """A request that the server has read whole."""

    method: str
    path: str
    headers: Message
    body: bytes


@dataclass
class Answer:
    """What the server sends back."""

    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def json(cls, value: object, status: int = 200) -> "Answer":
        """Make an answer whose body is this value as JSON."""
        return cls(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


@contextlib.contextmanager
def serve(respond: Callable[[Request], Answer | None]) -> Iterator[str]:
    """Yield the host and port. Where `respond` gives None, the connection is reset."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with contextlib.suppress(OSError, ValueError):  # clients get killed in mid-sentence
                if self.connection.recv(1, socket.MSG_PEEK) == _TLS_HELLO:
                    self.connection.recv(1 << 16)
                    self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")  # Docker then falls back to HTTP
                else:
                    super().handle()

        def log_message(self, *_: Any) -> None:
            pass

        def read_body(self) -> bytes:
            if self.headers.get("Transfer-Encoding") != "chunked":
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = b""
            while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                body += chunk
            return body

        def answer(self) -> None:
            answer = respond(Request(self.command, self.path, self.headers, self.read_body()))
            if answer is None:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.connection.close()
                self.close_connection = True
                return
            self.send_response_only(answer.status)
            for name, value in ({"Content-Length": str(len(answer.body))} | answer.headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(answer.body)

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    class Server(ThreadingHTTPServer):
        request_queue_size = 256  # ccache gives up on a connection after 100 ms

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
