"""A server for ccache's HTTP remote storage, held in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from sandbox.fakes import httpd


@contextmanager
def serve() -> Iterator[str]:
    """Yield the value for CCACHE_REMOTE_STORAGE."""
    entries: dict[str, bytes] = {}

    def respond(request: httpd.Request) -> httpd.Answer:
        if request.method == "PUT":
            entries[request.path] = request.body
            return httpd.Answer(201)
        entry = entries.get(request.path, b"")
        return httpd.Answer(200 if entry else 404, entry)

    with httpd.serve(respond) as address:
        yield f"http://{address}"
