"""Turns a stream of bytes into whole, redacted lines of text, in bounded memory."""

from collections.abc import Callable

from nightly.support.secrets import redact

LONGEST_LINE = 1 << 16
_HELD_BACK = 1 << 12  # of a line that is cut, since its end may be the start of a secret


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
