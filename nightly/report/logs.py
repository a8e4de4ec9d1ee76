"""Reads logs back, from this machine or from the registry."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nightly.records.kinds import in_scope
from nightly.records.record import Record, Result
from nightly.records.records import Records
from nightly.records.words import check_name
from nightly.report import console
from nightly.support import stop
from nightly.support.clock import now
from nightly.support.errors import NightlyError
from nightly.support.state import State

_POLL = 10  # seconds between two looks at the registry


class Log(NamedTuple):
    """The output of one build or check. Its lines are read only when they are asked for."""

    title: str
    lines: Iterable[str]


@dataclass(frozen=True)
class CellLogs:
    """The logs of one cell in one night, or of one of its images."""

    records: Records
    night: Record
    cell: str
    image: str | None

    def results(self, night: Record) -> list[Result]:
        """The results whose logs these are, as that record has them."""
        return [result for result in night.by_cell().get(self.cell, ()) if self.image in (None, result.image)]

    def read(self, *, failed_only: bool) -> list[Log]:
        """Every log, or only the failed steps and checks. A held image's come after the failure that it is held for."""
        results = self.results(self.night)
        held = {result.job_id for result in results if result.good and result.held}
        failed = [one for one in self.night.attempts if not (one.good or one.held or one.purpose)]
        at_the_head = {result.job_id: result for result in failed if result.job_id in held}
        logs = []
        for result in at_the_head.values():
            for title, lines in _logs_of(result, self.records, failed_only=failed_only):
                logs.append(Log(f"before the hold, {title}", lines))
        for result in results:
            logs += _logs_of(result, self.records, failed_only=failed_only)
        return logs

    def follow(self, state: State) -> None:
        """Prints the logs of a night that is running, until it ends."""
        if state.is_held():
            self._follow_files(state)
        else:
            console.err("the night runs on another machine; its logs come as each image ends")
            self._follow_records()

    def _follow_files(self, state: State) -> None:
        """Prints what a cell's logs gain, until the run ends. A shared build logs under whichever cell came first."""
        folder = state.logs / in_scope(self.records.scope, self.night.lock.date)
        keys = {result.key for result in self.results(self.night)}
        patterns = [f"{r.cell}/{r.image.replace('/', '_')}.*.log" for r in self.night.images if r.key in keys]
        offsets: dict[Path, int] = {}
        current = None
        has_ended = False
        while not has_ended:
            has_ended = not state.is_held()  # asked before reading, so that no last line is lost
            paths = {path for pattern in patterns for path in folder.glob(pattern)}
            for path in sorted(paths, key=lambda path: path.stat().st_mtime):
                with path.open("rb") as file:
                    file.seek(offsets.get(path, 0))
                    for line in file:
                        if not line.endswith(b"\n"):  # it is still being written
                            break
                        if path != current:
                            current = path
                            console.out(f"==> {path.name} <==")
                        console.out(line[:-1].decode(errors="replace"))
                        offsets[path] = offsets.get(path, 0) + len(line)
            stop.sleep(0 if has_ended else 0.2)

    def _follow_records(self) -> None:
        """Goes on until the night has ended, since a hold or a later run may build a job again."""
        shown: set[tuple[object, ...]] = set()
        while True:
            self.records.refresh()
            night = self.records.night(self.night.lock.date)
            over = not night.is_alive(now())
            for result in self.results(night):
                identity = result.job_id, result.finished
                if identity not in shown and (over or (result.finished and (result.stored_log or not result.log))):
                    shown.add(identity)
                    print_logs(_logs_of(result, self.records, failed_only=False))
            if over:
                return
            stop.sleep(_POLL)


def _lines(path: str | None, stored: str | None, records: Records, otherwise: str) -> Iterator[str]:
    try:
        if path and Path(path).is_file():
            with Path(path).open(encoding="utf-8", errors="replace") as file:
                yield from file
        elif stored:
            yield from records.log(stored).decode(errors="replace").splitlines(keepends=True)
        else:
            yield otherwise or "the log is only on the machine that ran this"
    except NightlyError as error:
        yield f"cannot read the log: {error}"


def _only_step(lines: Iterable[str], step: str) -> Iterator[str]:
    """Picks one step's lines. BuildKit interleaves steps, and numbers them anew for each platform and each try."""
    tries: list[list[str]] = []
    current: dict[tuple[str, str], list[str]] = {}
    for line in lines:
        found = re.match(r"((?:\S+/\S+ )?)#(\d+) (.*)", line)
        if not found:
            continue
        platform, number, text = found.groups()
        if text.startswith("building with "):  # BuildKit begins a try with these words
            current = {mark: kept for mark, kept in current.items() if mark[0] != platform}
        elif text.startswith(step) and (platform, number) not in current:
            tries.append(current.setdefault((platform, number), []))
        current.get((platform, number), []).append(line)
    failed = [kept for kept in tries if any(re.match(r"(\S+ )?#\d+ ERROR", line) for line in kept)]
    for kept in failed or tries:  # a step that ran out of time has no error line
        yield from kept


def _logs_of(result: Result, records: Records, *, failed_only: bool) -> Iterator[Log]:
    if result.failure or (result.log and not failed_only):
        yield Log(f"{result.image}: {result.status}", _build_lines(result, records, failed_only=failed_only))
    for outcome in result.outcomes:
        if outcome.status in ("failed", "regressed") or (outcome.log and not failed_only):
            lines = _lines(outcome.log, outcome.stored_log, records, outcome.excerpt or outcome.reason)
            why = f", {outcome.reason}" if outcome.reason and outcome.status != "passed" else ""
            yield Log(f"{result.image} {check_name(outcome)}: {outcome.status}{why}", lines)


def _build_lines(result: Result, records: Records, *, failed_only: bool) -> Iterator[str]:
    failure = result.failure
    if not failure:
        return _lines(result.log, result.stored_log, records, "")
    lines = _lines(result.log, result.stored_log, records, failure.excerpt or result.reason)
    has_log = result.stored_log or Path(result.log or "").is_file()
    return _only_step(lines, failure.step) if failed_only and failure.step and has_log else lines


def print_logs(logs: Iterable[Log]) -> None:
    """Prints each log under its title."""
    for title, lines in logs:
        console.out(f"==> {title} <==")
        line = None
        for line in lines:
            stop.check()
            console.out(line.removesuffix("\n"))
        if line is None:
            console.out("(it printed nothing)")
