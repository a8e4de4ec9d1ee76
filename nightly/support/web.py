"""One HTTP request with a deadline. Whatever may pass is raised as a TransientError."""

import contextlib
import email.utils
import functools
import io
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlsplit

from nightly.support import stop
from nightly.support.errors import NightlyError, TransientError
from nightly.support.reference import is_loopback
from nightly.support.text import printable

if TYPE_CHECKING:
    import requests

CONNECT_TIMEOUT = 15
SILENCE_TIMEOUT = 60
REPLY_TIMEOUT = 300
TRANSFER_TIMEOUT = 3600
MAX_REPLY = 256 << 20


@dataclass(frozen=True)
class Reply:
    """A server's answer. `url` is where it came from after redirects, and `next_page` is from its Link header."""

    status: int
    headers: Mapping[str, str]
    body: bytes
    url: str
    next_page: str | None

    @property
    def ok(self) -> bool:
        """Whether the status is a success."""
        return 200 <= self.status < 300

    def __str__(self) -> str:
        return f"HTTP {self.status} {' '.join(printable(self.body[:300].decode(errors='replace')).split())}".strip()


def send(method: str, url: str, into: IO[bytes] | None = None, **options: Any) -> Reply:
    """Sends one request and returns the answer. The options are those of `requests`.

    If `into` is given, a successful answer's body is written there and not kept in memory.
    """
    host = urlsplit(url).netloc.rpartition("@")[2]
    limit = TRANSFER_TIMEOUT if into or isinstance(options.get("data"), io.IOBase) else REPLY_TIMEOUT
    abandoned = threading.Event()
    try:
        # On a thread of its own, since neither a signal nor a deadline ends a read from a socket that drips.
        return stop.result(stop.spawn(lambda: _exchange(method, url, host, into, options, abandoned)), limit)
    except TimeoutError:
        raise TransientError(f"{host} did not finish its answer in {limit:.0f} s") from None
    finally:
        abandoned.set()


@functools.cache
def _session(loopback: bool) -> "requests.Session":
    import requests

    session = requests.Session()
    session.trust_env = not loopback  # as in Docker, loopback goes through no proxy
    return session


def _exchange(
    method: str, url: str, host: str, into: IO[bytes] | None, options: dict[str, Any], abandoned: threading.Event
) -> Reply:
    import requests  # a fifth of the start-up time, which commands that send nothing can do without

    if "Authorization" in options.get("headers", {}):
        options["auth"] = lambda request: request  # or ~/.netrc would replace the header
    body = io.BytesIO()
    try:
        session = _session(is_loopback(host))
        with session.request(method, url, timeout=(CONNECT_TIMEOUT, SILENCE_TIMEOUT), stream=True, **options) as got:
            sink = into if into and got.ok and not abandoned.is_set() else body
            sink.seek(0)
            sink.truncate()
            for chunk in got.iter_content(1 << 16):
                if abandoned.is_set() or body.tell() > MAX_REPLY:
                    raise TransientError(f"{host} did not finish its answer")
                sink.write(chunk)
    except requests.exceptions.SSLError as error:
        if "CERTIFICATE" in str(error):
            raise NightlyError(f"{host}'s certificate is not trusted; name your CA in REQUESTS_CA_BUNDLE") from None
        raise TransientError(f"cannot reach {host} over TLS: {_root_cause(error)}") from None
    except requests.RequestException as error:
        raise TransientError(f"cannot reach {host}: {_root_cause(error)}") from None
    reply = Reply(got.status_code, got.headers, body.getvalue(), got.url, got.links.get("next", {}).get("url"))
    throttled = reply.status == 403 and "Retry-After" in got.headers  # GitHub's way
    if throttled or reply.status in (408, 429) or (reply.status >= 500 and reply.status != 501):
        raise TransientError(f"{host} answered {reply}", _retry_after(got.headers.get("Retry-After", "")))
    return reply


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
