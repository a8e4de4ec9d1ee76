"""One HTTP request with a deadline. Whatever may pass is raised as a TransientError."""

import contextlib
import email.utils
import functools
import io
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, TypeVar
from urllib.parse import urljoin, urlsplit

from nightly.support import stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.reference import is_loopback
from nightly.support.text import printable

if TYPE_CHECKING:
    import requests

R = TypeVar("R")

CONNECT_TIMEOUT = 15
SILENCE_TIMEOUT = 60
REPLY_TIMEOUT = 300  # for a whole answer, or for each piece of a download
MAX_REPLY = 256 << 20
PIECE = 1 << 20
# GitHub throttles with a 403, and asks clients to wait a minute or more.
THROTTLED = re.compile(r"rate limit", re.IGNORECASE)
THROTTLE_LASTS = 300


@dataclass(frozen=True)
class Reply:
    """A server's answer. `url` is where it came from after redirects, and `next_page` is from its Link header."""

    status: int
    headers: Mapping[str, str]
    body: bytes
    url: str
    next_page: str | None
    pieces: Iterable[bytes] = ()  # in place of `body`, for a request that asked for a stream

    @property
    def ok(self) -> bool:
        """Whether the status is a success."""
        return 200 <= self.status < 300

    def __str__(self) -> str:
        words = printable(self.body[:300].decode(errors="replace")).split()
        return " ".join(["HTTP", str(self.status), *words])


@dataclass(frozen=True)
class Upload:
    """A request body of any size, which is never in memory at once. Each try calls `pieces` afresh."""

    size: int
    pieces: Callable[[], Iterable[bytes]]

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.pieces())


def send(method: str, url: str, *, into: IO[bytes] | None = None, stream: bool = False, **options: Any) -> Reply:
    """Sends one request and returns the answer. The options are those of `requests`.

    A successful answer's body is not kept in memory if it is to be written `into` a file, or read as a `stream`.
    """
    host = urlsplit(url).netloc.rpartition("@")[2]
    limit: float = REPLY_TIMEOUT
    options["timeout"] = CONNECT_TIMEOUT, SILENCE_TIMEOUT
    upload = options.get("data")
    if isinstance(upload, Upload):
        # A registry is silent while it hashes and moves the blob. The first timeout also applies to each write.
        silence = 180 + upload.size / 10e6
        options["timeout"] = silence, silence
        limit += silence + upload.size / 100e3  # even 100 kB a second will do
    reply = _within(limit, host, lambda: _exchange(method, url, host, options, stream=stream or bool(into)))
    if into and reply.ok:
        into.seek(0)
        into.truncate()
        into.writelines(reply.pieces)
    return reply


def _within(seconds: float, host: str, work: Callable[[], R]) -> R:
    """Works on a thread of its own, since neither a signal nor a deadline ends a read from a socket that drips."""
    import requests  # a fifth of the start-up time, which commands that send nothing can do without

    try:
        return stop.result(stop.spawn(work), seconds)
    except TimeoutError:
        raise TransientError(f"{host} did not finish its answer in {seconds:.0f} s") from None
    except requests.exceptions.SSLError as error:
        if "CERTIFICATE" in str(error):
            raise NightlyError(f"{host}'s certificate is not trusted; name your CA in REQUESTS_CA_BUNDLE") from None
        raise TransientError(f"cannot reach {host} over TLS: {_root_cause(error)}") from None
    except requests.RequestException as error:
        raise TransientError(f"cannot reach {host}: {_root_cause(error)}") from None


@functools.cache
def _session(*, loopback: bool) -> "requests.Session":
    from http.cookiejar import DefaultCookiePolicy

    import requests

    session = requests.Session()
    session.trust_env = not loopback  # as in Docker, loopback goes through no proxy
    # Harbor takes a request with its cookie for a browser's, and refuses it as a forgery.
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
    return session


def _exchange(method: str, url: str, host: str, options: dict[str, Any], *, stream: bool) -> Reply:
    if "Authorization" in options.get("headers", {}):
        options["auth"] = lambda request: request  # or ~/.netrc would replace the header
    got = _session(loopback=is_loopback(host)).request(method, url, stream=True, **options)
    next_page = urljoin(got.url, got.links["next"]["url"]) if "next" in got.links else None
    if stream and 200 <= got.status_code < 300:
        return Reply(got.status_code, got.headers, b"", got.url, next_page, _pieces(got, host))
    with got, io.BytesIO() as body:
        for piece in got.iter_content(PIECE):
            body.write(piece)
            if body.tell() > MAX_REPLY:
                raise TransientError(f"{host} did not finish its answer")
        reply = Reply(got.status_code, got.headers, body.getvalue(), got.url, next_page)
    _raise_if_transient(reply, host)
    return reply


def _pieces(response: "requests.Response", host: str) -> Iterator[bytes]:
    content = response.iter_content(PIECE)
    while piece := _within(REPLY_TIMEOUT, host, lambda: next(content, b"")):
        yield piece


def _raise_if_transient(reply: Reply, host: str) -> None:
    asked = reply.headers.get("Retry-After", "")
    server_fault = reply.status >= 500 and reply.status != 501  # 501 is "not implemented", which stays so
    if server_fault or reply.status in (408, 429) or (reply.status == 403 and asked):
        raise TransientError(f"{host} answered {reply}", _retry_after(asked))
    if reply.status == 403 and THROTTLED.search(reply.body.decode(errors="replace")):
        raise TransientError(f"{host} answered {reply}", may_last=THROTTLE_LASTS)


def _root_cause(error: BaseException) -> str:
    # The outer messages repeat the URL, whose path can be a secret.
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or type(error).__name__


def _retry_after(header: str) -> float:
    with contextlib.suppress(ValueError):
        return max(0, float(header))
    with contextlib.suppress(ValueError):
        return max(0, email.utils.parsedate_to_datetime(header).timestamp() - time.time())
    return 0
