"""Keeps credentials out of whatever is printed or stored."""

import re
import threading
from collections.abc import Callable
from urllib.parse import unquote

from nightly.support.text import printable

# People paste a password with a `/` in it as it is. After a port number, the `@` belongs to the path.
_PASSWORD = r"[^/\s:@\[]*:(?!\d+/)\S*?@(?=[^@/\s]*(?:[/\s]|$))"
_USERINFO = re.compile(rf"(?<=://)(?:[^/\s]+@|{_PASSWORD})")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
# Masking anything shorter would shred the logs, and show the value by what goes missing.
SHORTEST = 4
_TOKEN = re.compile(r"(?=.*[A-Z0-9]).{12,}")  # too long for a version, and not plain words
LONGEST_LINE = 1 << 16
_HELD_BACK = 1 << 12  # of a line that is cut, since its end may be the start of a secret
_known: list[str] = []  # the longest first, so that a secret that contains another is masked whole
_lock = threading.Lock()


def register(secret: str) -> None:
    """Masks this value from now on; line by line, since logs put a prefix before each line."""
    lines = {line.strip() for line in _CERTIFICATE.sub("", secret).splitlines()}
    _mask({line for line in lines if len(line) >= SHORTEST})
    register_tokens(secret)


def register_tokens(text: str) -> None:
    """Masks what may be a token in each URL's path or query, since a tool repeats it in the URLs that it derives."""
    for path in re.findall(r"https?://[^/\s]+(\S*)", text):
        _mask({part for part in re.split("[/?&=#]", path) if _TOKEN.fullmatch(part)})


def _mask(secrets: set[str]) -> None:
    with _lock:
        _known[:] = sorted(secrets.union(_known), key=len, reverse=True)


def without_credentials(url: str) -> str:
    """Returns the URL without its login, which is masked from now on. An ssh user name stays: it is no secret."""
    found = _USERINFO.search(url)
    if not found:
        return url
    user, _, password = found[0][:-1].partition(":")
    if url.startswith("ssh://") and not password:
        return url
    register(password or user)
    register(unquote(password or user))
    return url.replace(found[0], "", 1)


def has_password(text: str) -> bool:
    """Whether the text has a URL with a login in it. An ssh user name is none, nor is a variable that a shell fills."""
    for scheme, rest in re.findall(r"(\w+)://(\S*)", text):
        login = _USERINFO.match(f"://{rest}", 3)
        if login and "$" not in login[0] and (scheme != "ssh" or ":" in login[0]):
            return True
    return False


def redact(text: str) -> str:
    """Returns the text with each registered secret, and the login of any URL, replaced by `***`."""
    with _lock:
        known = list(_known)
    # Colour codes may stand inside a secret, and would be dropped later on.
    if (plain := printable(text)) != text and (masked := redact(plain)) != plain:
        return masked
    for secret in known:
        text = text.replace(secret, "***")
    return _USERINFO.sub("***@", text) if "://" in text else text


class Lines:
    """Collects a program's output and passes it on as whole lines, with secrets masked."""

    def __init__(self, take: Callable[[str], object]) -> None:
        """`take` gets one or more lines at a time, each ending in a newline."""
        self._take = take
        self._rest = b""

    def feed(self, chunk: bytes) -> None:
        """Takes the next piece of output."""
        whole, newline, self._rest = (self._rest + chunk).rpartition(b"\n")
        if newline:
            self._take(redact(whole.decode(errors="replace")) + "\n")
        if len(self._rest) > LONGEST_LINE:
            text = redact(self._rest.decode(errors="replace"))
            self._take(text[:-_HELD_BACK] + "\n")
            self._rest = text[-_HELD_BACK:].encode()

    def close(self) -> None:
        """Passes on a last line that has no newline."""
        if self._rest:
            self.feed(b"\n")
