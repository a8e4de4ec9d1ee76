"""Prints text as text: no secret, no control character, and nothing that a CI runner would obey."""

import contextlib
import itertools
import json
import logging
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TextIO

import typer

from nightly.support.secrets import redact
from nightly.support.text import printable

_WIDEST = 300  # a longer value, such as a list of a thousand tags, does not widen all the other rows
Row = Sequence[str]

_COLOURS = {
    **dict.fromkeys(("built", "reused", "reuse", "passed", "ok"), "green"),
    **dict.fromkeys(("failed", "rejected", "regressed", "stale", "withdrawn"), "red"),
    **dict.fromkeys(("blocked", "cancelled", "skipped", "build", "held", "paused", "untested"), "yellow"),
}


def _on_github() -> bool:
    """Whether this is a job of GitHub Actions."""
    return os.environ.get("GITHUB_ACTIONS") == "true"


def is_terminal(stream: TextIO) -> bool:
    """Whether the stream is a terminal that can show styles and redraw lines."""
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def safe(text: str) -> str:
    """The text without secrets, control characters, or anything that GitHub's runner would take for a command."""
    text = printable(redact(text))
    if _on_github():
        text = re.sub(r"(?m)^([^\S\n]*):(?=:)", r"\1: ", text.replace("##[", "## ["))
    return text


def out(text: str = "") -> None:
    """Prints a line on standard output."""
    print(safe(text), flush=True)


def paragraphs(*texts: str) -> None:
    """Prints the texts that are not empty, each after an empty line."""
    for text in filter(None, texts):
        out(f"\n{text}")


def err(text: str) -> None:
    """Prints a line on standard error."""
    with contextlib.suppress(OSError):  # a night outlives the terminal that started it
        sys.stderr.write(safe(text) + "\n")


def annotate(level: Literal["error", "warning"], message: str) -> None:
    """Under GitHub Actions, shows a message at the top of the workflow's run."""
    if _on_github():
        escaped = safe(message)[:4000].replace("%", "%25").replace("\n", "%0A")
        sys.stderr.write(f"::{level} title=nightly::{escaped}\n")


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


def table(header: Row, rows: Iterable[Row], *, skip_empty_columns: bool = False) -> None:
    """Prints a table. It never cuts a value, so that the value can be copied.

    On a terminal, the columns that do not fit go on lines of their own, under each row.
    """
    columns = []
    for title, *given in zip(header, *rows, strict=True):
        if any(given) or not skip_empty_columns:
            columns.append([safe(value.replace("\n", " ")) for value in (title, *given)])
    widths = [min(max(map(len, column)), _WIDEST) for column in columns]
    fitting = _columns_that_fit(widths)
    styled = is_terminal(sys.stdout) and not os.environ.get("NO_COLOR")
    for number, row in enumerate(zip(*columns, strict=True)):
        line = ""
        for value, column, width in zip(row[:fitting], columns, widths, strict=False):
            line += (_styled(value, column[0]) if styled else value) + " " * max(width + 2 - len(value), 2)
        print(line.rstrip(), flush=True)
        for value, column in zip(row[fitting:], columns[fitting:], strict=True):
            if number and value:
                print(f"    {column[0].lower()}: {value}", flush=True)


def _columns_that_fit(widths: Sequence[int]) -> int:
    room = shutil.get_terminal_size().columns if is_terminal(sys.stdout) else math.inf
    return max(1, sum(end - 2 <= room for end in itertools.accumulate(width + 2 for width in widths)))


def _styled(value: str, title: str) -> str:
    if value == title:
        return typer.style(value, bold=True)
    colour = _COLOURS.get(value.rpartition(", ")[2] if value.startswith(("built, ", "reused, ")) else value)
    return typer.style(value, fg=colour) if colour else value


def tables(rows_by_header: Mapping[Row, Sequence[Row]], *, skip_empty_columns: bool = False) -> None:
    """Prints the tables that have rows, each after an empty line."""
    for header, rows in rows_by_header.items():
        if rows:
            out()
            table(header, rows, skip_empty_columns=skip_empty_columns)
