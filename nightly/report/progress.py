"""Shows a run as it goes: a live view on a terminal, timestamped lines anywhere else."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from nightly.report import console
from nightly.store.record import JobId, Result, now
from nightly.support.text import duration

if TYPE_CHECKING:
    from rich.table import Table


class Lines:
    def __init__(self) -> None:
        self._running: dict[JobId, tuple[float, str]] = {}  # since when, and the current step

    def say(self, text: str) -> None:
        console.err(f"{now():%Y-%m-%dT%H:%M:%SZ} {text}")

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def step(self, job_id: JobId, text: str) -> None:
        since, previous = self._running.get(job_id, (time.monotonic(), ""))
        self._running[job_id] = since, text
        if text != previous:
            self._show_step(f"{job_id.cell} {job_id.image}: {text[:160]}")

    def _show_step(self, line: str) -> None:
        self.say(line)

    def finished(self, result: Result) -> None:
        self._running.pop(result.job_id, None)
        took = f" in {duration(result.seconds)}" if result.seconds else ""
        self.say(f"{result.cell} {result.image}: {result.status}{took} ({result.reason})")


class LiveView(Lines):
    def _show_step(self, line: str) -> None:
        """The table shows it."""

    def __rich__(self) -> "Table":
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2), expand=True)
        for style, ratio in (("bold", None), ("", None), ("cyan", None), ("dim", 1)):
            table.add_column(style=style, no_wrap=True, ratio=ratio)
        for job_id, (since, step) in list(self._running.items()):
            table.add_row(*(Text(console.safe(text)) for text in (*job_id, duration(time.monotonic() - since), step)))
        return table


@contextlib.contextmanager
def watching() -> Iterator[Lines]:
    if not console.is_terminal(sys.stderr):
        yield Lines()
        return
    from rich.console import Console
    from rich.live import Live

    view = LiveView()
    terminal = Console(stderr=True, color_system=None if os.environ.get("NO_COLOR") else "auto", soft_wrap=True)
    with Live(view, console=terminal, transient=True, redirect_stdout=False):
        yield view
