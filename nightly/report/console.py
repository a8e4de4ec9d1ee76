"""Prints text as text: no secret, no control character, and nothing that a CI runner would obey."""

import contextlib
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TextIO

from nightly.support.secrets import redact
from nightly.support.text import printable

COLOURS = {
    **dict.fromkeys(("built", "reused", "reuse", "passed", "ok"), "green"),
    **dict.fromkeys(("failed", "rejected", "regressed", "stale", "withdrawn"), "red"),
    **dict.fromkeys(("blocked", "cancelled", "skipped", "build", "held", "built, held", "reused, held"), "yellow"),
}


def on_github() -> bool:
    """Whether this is a job of GitHub Actions."""
    return os.environ.get("GITHUB_ACTIONS") == "true"


def is_terminal(stream: TextIO) -> bool:
    """Whether the stream is a terminal that can show styles and redraw lines."""
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def safe(text: str) -> str:
    """The text without secrets, control characters, or anything that GitHub's runner would take for a command."""
    text = printable(redact(text))
    if on_github():
        text = re.sub(r"(?m)^([^\S\n]*):(?=:)", r"\1: ", text.replace("##[", "## ["))
    return text


def out(text: str = "") -> None:
    """Prints a line on standard output."""
    print(safe(text), flush=True)


def err(text: str) -> None:
    """Prints a line on standard error."""
    with contextlib.suppress(OSError):  # a night outlives the terminal that started it
        sys.stderr.write(safe(text) + "\n")


class _WarningPrinter(logging.Handler):
    """Shows each warning once."""

    def __init__(self) -> None:
        super().__init__()
        self.show: Callable[[str], None] = err
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if text not in self._shown:
            self._shown.add(text)
            self.show(f"warning: {text}")


warnings = _WarningPrinter()


def out_json(document: object) -> None:
    """Prints a JSON document on standard output."""
    print(json.dumps(document, indent=2).replace("##[", "#\\u0023["), flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table. It never cuts or wraps a value, so that the value can be copied."""
    lines = [[safe(" ".join(value.split("\n"))) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = [
        [value.ljust(width) for value, width in zip(line[:-1], widths, strict=False)] + line[-1:] for line in lines
    ]
    if not is_terminal(sys.stdout) or os.environ.get("NO_COLOR"):
        print("\n".join("  ".join(line).rstrip() for line in padded), flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    for number, line in enumerate(padded):
        console.print(Text("  ").join(Text(v, COLOURS.get(v.strip(), "") if number else "bold") for v in line))


def table_of_filled_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a table without the columns that are empty in every row."""
    filled = [column for column in range(len(header)) if any(row[column] for row in rows)]
    table([header[column] for column in filled], ([row[column] for column in filled] for row in rows))
