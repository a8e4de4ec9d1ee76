"""Shows a run as it goes: a live view on a terminal, timestamped lines anywhere else."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nightly.records.record import JobId, Result
from nightly.report import console
from nightly.report.problems import find_problems
from nightly.support.clock import now
from nightly.support.text import counted, duration

if TYPE_CHECKING:
    from rich.console import RenderableType

_STEP_WIDTH = 160


@dataclass
class _Activity:
    """What an unfinished job is doing."""

    needs: Sequence[JobId] = ()
    last_seconds: float | None = None
    started: float | None = None  # by the monotonic clock; waiting for a builder does not count
    step: str = ""
    is_waiting: bool = True


class PlainView:
    """Shows a run as timestamped lines on standard error. This is a `night.request.Observer`."""

    def __init__(self) -> None:
        self._jobs: dict[JobId, _Activity] = {}
        self._failed: list[Result] = []

    def say(self, text: str) -> None:
        """Shows a line of news."""
        console.err(f"{now():%Y-%m-%dT%H:%M:%SZ} {text}")

    def planned(self, job_id: JobId, needs: Sequence[JobId], last_seconds: float | None) -> None:
        """Takes note of a job that is yet to start, and of how long its last build took."""
        self._jobs[job_id] = _Activity(needs, last_seconds)

    def step(self, job_id: JobId, text: str, *, waiting: bool = False) -> None:
        """Shows that a job has reached a new step, has counted further in one, or waits."""
        job = self._jobs.setdefault(job_id, _Activity())
        if text == job.step:
            return
        job.step, job.is_waiting = text, waiting
        line = f"{job_id.cell} {job_id.image}: {text[:_STEP_WIDTH]}"
        if job.started is None and not waiting:
            job.started = time.monotonic()
            if job.last_seconds:
                line += f" (took {duration(job.last_seconds)} last time)"
        self._show_step(line)

    def _show_step(self, line: str) -> None:
        self.say(line)

    def finished(self, result: Result) -> None:
        """Shows how a job has ended."""
        self._jobs.pop(result.job_id, None)
        took = f" in {duration(result.seconds)}" if result.seconds else ""
        self.say(f"{result.cell} {result.image}: {result.status}{took} ({self._reason(result)})")

    def _reason(self, result: Result) -> str:
        """The result's reason, unless another cell has failed in the same way."""
        if result.status != "failed":
            return result.reason
        self._failed.append(result)
        shared = next(problem for problem in find_problems(list(self._failed)) if result in problem.results)
        return result.reason if shared.cells[0] == result.cell else f"as in {shared.cells[0]}"


class LiveView(PlainView):
    """Shows a run on a terminal: a line for each job at work, and under them what is waiting."""

    def _show_step(self, line: str) -> None:
        """The table shows it."""

    def __rich__(self) -> "RenderableType":
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        jobs = dict(self._jobs)  # other threads change it meanwhile
        table = Table.grid(padding=(0, 2), expand=True)
        for style in ("bold", "", "cyan", "dim"):
            table.add_column(style=style, no_wrap=True)
        table.add_column(no_wrap=True, ratio=1)
        for job_id, job in jobs.items():
            if job.started is not None and not job.is_waiting:
                last = f"last {duration(job.last_seconds)}" if job.last_seconds else ""
                values = *job_id, duration(time.monotonic() - job.started), last, job.step
                table.add_row(*(Text(console.safe(value)) for value in values))
        waiting = (Text(console.safe(line), "dim", no_wrap=True, overflow="ellipsis") for line in _waiting(jobs))
        return Group(table, *waiting)


def _waiting(jobs: dict[JobId, _Activity]) -> Iterator[str]:
    """A line for each image and what it waits for, so that forty cells still fit on a screen."""
    cells: dict[str, list[str]] = {}
    for job_id, job in jobs.items():
        if job.is_waiting:
            needs = ", ".join(need.image for need in job.needs if need in jobs)
            what = f"waiting for {needs}" if needs else "waiting"
            cells.setdefault(f"{job.step or what}: {job_id.image}", []).append(job_id.cell)
    for what, names in cells.items():
        yield f"{what} in {names[0] if len(names) == 1 else counted(len(names), 'cell')}"


@contextlib.contextmanager
def watching() -> Iterator[PlainView]:
    """Gives the view that suits standard error, and keeps a live one on the screen until the block ends."""
    view = LiveView() if console.is_terminal(sys.stderr) else PlainView()
    console.warnings.show = view.say
    if not isinstance(view, LiveView):
        yield view
        return
    from rich.console import Console
    from rich.live import Live

    terminal = Console(stderr=True, color_system=None if os.environ.get("NO_COLOR") else "auto", soft_wrap=True)
    with Live(view, console=terminal, transient=True, redirect_stdout=False):
        yield view
