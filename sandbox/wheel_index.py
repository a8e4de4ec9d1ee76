"""A loopback package index that is laid out like pytorch's: a folder for each CUDA version, and HTML pages only."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from packaging.utils import parse_wheel_filename

from sandbox import httpd


class WheelIndex:
    """Serves the wheels that are added to it, and counts the bytes that it sends."""

    def __init__(self) -> None:
        self.address, self.sent, self.takes_ranges = "", 0, True
        self._files: dict[str, Path] = {}
        self._pages: dict[str, str] = defaultdict(str)

    def url(self, channel: str = "cu130") -> str:
        """The index of one CUDA version."""
        return f"http://{self.address}/whl/nightly/{channel}"

    def add(self, wheel: Path, channel: str = "cu130") -> None:
        """Publishes a wheel."""
        path = f"/whl/nightly/{channel}/{quote(wheel.name)}"
        with wheel.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        self._files[path] = wheel
        project = parse_wheel_filename(wheel.name)[0]
        self._pages[f"/whl/nightly/{channel}/{project}/"] += f'<a href="{path}#sha256={sha256}">{wheel.name}</a><br/>\n'

    def respond(self, request: httpd.Request) -> httpd.Answer:
        """Answers as S3 does."""
        if request.path in self._pages:
            return httpd.Answer(200, self._pages[request.path].encode(), {"Content-Type": "text/html"})
        if request.path not in self._files:
            return httpd.Answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        path, answer = self._files[request.path], httpd.Answer()
        size = path.stat().st_size
        first, last = 0, size - 1
        if self.takes_ranges and request.headers["Range"]:
            first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
            answer = httpd.Answer(206, headers={"Content-Range": f"bytes {first}-{last}/{size}"})
        with path.open("rb") as file:
            file.seek(first)
            answer.body = file.read(last - first + 1)
        self.sent += len(answer.body)
        return answer


@contextlib.contextmanager
def serve() -> Iterator[WheelIndex]:
    """Yields an index that is empty so far."""
    index = WheelIndex()
    with httpd.serve(index.respond) as index.address:
        yield index
