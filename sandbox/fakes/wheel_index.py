"""A loopback package index that is laid out like pytorch's: a folder for each CUDA version, and HTML pages only."""

import contextlib
import fnmatch
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

from packaging.utils import canonicalize_name

from sandbox.fakes import httpd


class WheelIndex:
    """Serves the wheels that are added to it, and notes what it sends."""

    def __init__(self) -> None:
        self.address, self.sent, self.takes_ranges, self.gives_hashes = "", 0, True, True
        self.asked: list[str] = []  # the name of each file of which any part was sent
        self.downloaded: list[str] = []  # and of each that was sent whole
        self.rewrite_page: Callable[[str], str] = str
        self.rewrite_answer: Callable[[httpd.Request, httpd.Answer], httpd.Answer] = lambda _, answer: answer
        self._files: dict[str, Path] = {}
        self._pages: dict[str, dict[str, str]] = defaultdict(dict)

    def url(self, channel: str = "cu130") -> str:
        """The index of one CUDA version."""
        return f"http://{self.address}/whl/nightly/{channel}"

    def add(self, wheel: Path, channel: str = "cu130") -> None:
        """Publishes a wheel, in place of any of the same name."""
        path = f"/whl/nightly/{channel}/{quote(wheel.name)}"
        with wheel.open("rb") as file:
            link = f"{path}#sha256={hashlib.file_digest(file, 'sha256').hexdigest()}" if self.gives_hashes else path
        self._files[path] = wheel
        project = canonicalize_name(wheel.name.partition("-")[0])
        self._pages[f"/whl/nightly/{channel}/{project}/"][wheel.name] = f'<a href="{link}">{wheel.name}</a><br/>\n'

    def remove(self, pattern: str) -> None:
        """Takes the wheels whose names fit a glob off their pages, and deletes them."""
        for links in self._pages.values():
            for name in fnmatch.filter(list(links), pattern):
                del links[name]
        self._files = {path: wheel for path, wheel in self._files.items() if not wheel.match(pattern)}

    def respond(self, request: httpd.Request) -> httpd.Answer:
        """Answers as S3 does, to which a bare `+` is a space."""
        if request.path in self._pages:
            page = self.rewrite_page("".join(self._pages[request.path].values()))
            return httpd.Answer(200, page.encode(), {"Content-Type": "text/html"})
        path = self._files.get(request.path)
        if not (path and path.exists()):
            return httpd.Answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        size = path.stat().st_size
        answer = httpd.Answer(headers={"ETag": f'"{path.stat().st_mtime_ns}"'})
        first, last = 0, size - 1
        if self.takes_ranges and request.headers["Range"]:
            first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
            answer.status, answer.headers["Content-Range"] = 206, f"bytes {first}-{last}/{size}"
        else:
            self.downloaded.append(path.name)
        with path.open("rb") as file:
            file.seek(first)
            answer.body = file.read(last - first + 1)
        self.sent += len(answer.body)
        self.asked.append(path.name)
        return self.rewrite_answer(request, answer)


@contextlib.contextmanager
def serve() -> Iterator[WheelIndex]:
    """Yields an index that is empty so far."""
    index = WheelIndex()
    with httpd.serve(index.respond) as index.address:
        yield index
