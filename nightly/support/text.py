"""Small conversions between values and text."""

import hashlib
import json
import re
import textwrap

_COLOURS = re.compile(r"\x1b\[[0-9;:]*[mK]|\r")
# Control characters could drive a terminal, and these of Unicode's turn the text round.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Drops colour codes and carriage returns, and writes other control characters out, as in `\\x07`."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), _COLOURS.sub("", text))


def prefixed(text: str, prefix: str) -> str:
    """Puts a prefix before each line, to tell apart those of several programs in one log."""
    return textwrap.indent(text, prefix, lambda line: True)


def fingerprint(value: object, length: int = 32) -> str:
    """Returns a hash, in hex digits, of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def slug(*parts: str) -> str:
    """Returns a readable name for a tag or a file, of at most 64 characters, that differs for different parts."""
    return re.sub(r"[^A-Za-z0-9-]+", "_", "-".join(parts))[:55] + "-" + fingerprint(parts, 8)


def short_id(commit_or_digest: str) -> str:
    """The start of a commit id or of a digest, as git and Docker shorten them."""
    return commit_or_digest[: 19 if ":" in commit_or_digest else 7]


def counted(count: int, noun: str) -> str:
    """Returns text such as `1 cell` or `2 cells`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """Returns text such as `4.2s`, `1m01s` or `2d02h`."""
    if seconds < 60:
        return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def size(count: float) -> str:
    """Returns a number of bytes as text such as `1.5 kB`."""
    for unit in ("B", "kB", "MB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB" if abs(count) < 999.5 else f"{count:,.0f} GB"
