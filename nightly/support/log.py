"""Turns a stream of bytes into whole, redacted lines of text, in bounded memory."""

from collections.abc import Callable

from nightly.support.secrets import redact

LONGEST_LINE = 1 << 16


class Lines:
    def __init__(self, take: Callable[[str], object]) -> None:
        """`take` gets one or more lines at a time, each ending in a newline."""
        self._take = take
        self._rest = b""

    def feed(self, chunk: bytes) -> None:
        whole, newline, self._rest = (self._rest + chunk).rpartition(b"\n")
        if newline:
            self._take(redact(whole.decode(errors="replace")) + "\n")
        if len(self._rest) > LONGEST_LINE:
            self.close()

    def close(self) -> None:
        if self._rest:
            self.feed(b"\n")
