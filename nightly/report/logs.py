"""Reads logs back, from this machine or from the registry."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from nightly.report import console
from nightly.store.record import JobId, Record, Result, now
from nightly.store.records import Records
from nightly.support import stop
from nightly.support.errors import NightlyError

Log = tuple[str, Iterable[str]]
_POLL = 10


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


def only_step(lines: Iterable[str], step: str) -> Iterator[str]:
    """BuildKit interleaves steps, and numbers them anew for each platform and each try."""
    tries: list[list[str]] = []
    current: dict[tuple[str, str], list[str]] = {}
    for line in lines:
        if not (found := re.match(r"((?:\S+/\S+ )?)#(\d+) (.*)", line)):
            continue
        platform, number, text = found.groups()
        if text.startswith("building with "):
            current = {mark: kept for mark, kept in current.items() if mark[0] != platform}
        elif text.startswith(step) and (platform, number) not in current:
            tries.append(current.setdefault((platform, number), []))
        current.get((platform, number), []).append(line)
    failed = [kept for kept in tries if any(re.match(r"(\S+ )?#\d+ ERROR", line) for line in kept)]
    for kept in failed or tries:  # a step that ran out of time has no error line
        yield from kept


def logs_of(result: Result, records: Records, failed_only: bool) -> Iterator[Log]:
    failure = result.failure
    if failure or (result.log and not failed_only):
        lines = _lines(result.log, result.stored_log, records, (failure.excerpt or result.reason) if failure else "")
        whole = not (
            failed_only and failure and failure.step and (result.stored_log or Path(result.log or "").is_file())
        )
        yield f"{result.image}: {result.status}", lines if whole or not failure else only_step(lines, failure.step)
    for outcome in result.outcomes:
        if outcome.status in ("failed", "regressed") or (outcome.log and not failed_only):
            lines = _lines(outcome.log, outcome.stored_log, records, outcome.excerpt or outcome.reason)
            why = f", {outcome.reason}" if outcome.reason and outcome.status != "passed" else ""
            yield f"{result.image} {outcome.name}: {outcome.status}{why}", lines


def print_logs(logs: Iterable[Log]) -> None:
    for title, lines in logs:
        console.out(f"==> {title} <==")
        line = None
        for line in lines:
            stop.check()
            console.out(line.removesuffix("\n"))
        if line is None:
            console.out("(it printed nothing)")


def follow(folder: Path, night: Record, cell: str, image: str | None, running: Callable[[], bool]) -> None:
    """Prints what a cell's logs gain, until the run ends. A shared build logs under whichever cell came first."""
    keys = {result.key for result in night.by_cell()[cell] if image in (None, result.image)}
    patterns = [f"{r.cell}/{r.image.replace('/', '_')}.*.log" for r in night.images if r.key in keys]
    offsets: dict[Path, int] = {}
    current = None
    last_look = False
    while not last_look:
        last_look = not running()
        paths = {path for pattern in patterns for path in folder.glob(pattern)}
        for path in sorted(paths, key=lambda path: path.stat().st_mtime):
            with path.open("rb") as file:
                file.seek(offsets.get(path, 0))
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    if path != current:
                        current = path
                        console.out(f"==> {path.name} <==")
                    console.out(line[:-1].decode(errors="replace"))
                    offsets[path] = offsets.get(path, 0) + len(line)
        stop.sleep(0 if last_look else 0.2)


def follow_records(records: Records, date: str, cell: str, image: str | None) -> None:
    shown: set[JobId] = set()
    while True:
        night = records.night(date)
        over = not night.is_alive(now())
        waiting = [r for r in night.by_cell()[cell] if image in (None, r.image) and r.job_id not in shown]
        for result in waiting:
            if over or (result.finished and (result.stored_log or not result.log)):
                shown.add(result.job_id)
                print_logs(logs_of(result, records, failed_only=False))
        if all(result.job_id in shown for result in waiting):
            return
        stop.sleep(_POLL)
