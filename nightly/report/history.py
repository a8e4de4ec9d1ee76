"""The tables of the report: the grid, what went wrong, the sources and what to pull."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nightly.config.links import commit_url, compare_url
from nightly.config.lock import LockedSource
from nightly.store.record import JobId, Record, Result, cell_status
from nightly.support import secrets

# A sign and its meaning for each state, so that colour never speaks alone.
MARKS = {
    "built": ("✓", "built"),
    "reused": ("=", "reused"),
    "warned": ("!", "passed, with a warning"),
    "failed": ("✕", "failed to build"),
    "rejected": ("▼", "rejected by a check"),
    "blocked": ("⊘", "blocked"),
    "cancelled": ("…", "not finished"),
}
_CAUSES = {
    "network": "network fault",
    "memory": "out of memory",
    "disk": "disk full",
    "timeout": "timed out",
    "login": "login refused",
    "builder": "builder fault",
}
# Months of broken nights must still make a page that a phone can load.
RECENT_NIGHTS = 7
RECENT_EXCERPT = 8000
OLD_EXCERPT = 1000


class Problem(NamedTuple):
    state: str
    image: str
    what: str
    reason: str
    excerpt: str


@dataclass
class Trouble:
    """One problem, and all the cells that had it that night."""

    anchor: str
    problem: Problem
    cells: list[str] = field(default_factory=list)


class Square(NamedTuple):
    state: str
    anchor: str | None


class SourceRow(NamedTuple):
    name: str
    source: LockedSource
    url: str | None
    before: LockedSource | None
    compare: str | None


class Pull(NamedTuple):
    result: Result
    night: Record
    command: str


def troubles(night: Record, age: int) -> list[Trouble]:
    """The worst come first. `age` counts nights back from the newest."""
    limit = RECENT_EXCERPT if age < RECENT_NIGHTS else OLD_EXCERPT
    found: dict[Problem, Trouble] = {}
    for result in night.images:
        for problem in _problems(result):
            if problem not in found:
                shown = problem._replace(excerpt=_tail(problem.excerpt, limit))
                found[problem] = Trouble(f"n{night.lock.date}-{len(found)}", shown)
            found[problem].cells.append(result.cell)
    order = ["failed", "rejected", "blocked", "warned"]
    return sorted(found.values(), key=lambda trouble: order.index(trouble.problem.state))


def _problems(result: Result) -> Iterator[Problem]:
    bad = [check for check in result.outcomes if check.rejects or check.status in ("failed", "regressed")]
    for check in bad:
        state = "rejected" if check.rejects else "warned"
        yield Problem(state, result.image, f"{check.name} {check.status}", check.reason, check.excerpt)
    if result.status in ("failed", "rejected", "blocked") and not any(check.rejects for check in bad):
        what, reason, excerpt = MARKS[result.status][1], result.reason, ""
        if failure := result.failure:
            what += f": {_CAUSES[failure.cause]}" if failure.cause in _CAUSES else ""
            reason += f"\n{failure.step}" if failure.step not in reason else ""
            excerpt = failure.excerpt
        yield Problem(result.status, result.image, what, reason.strip(), excerpt)


def _tail(excerpt: str, limit: int) -> str:
    # Masked before it is cut, or half of a secret would get through.
    excerpt = secrets.redact(excerpt).strip("\n")
    return excerpt if len(excerpt) <= limit else "… " + excerpt[-limit:]


def grid(nights: Sequence[Record], troubles: Sequence[list[Trouble]]) -> dict[str, list[Square | None]]:
    """A row for each cell, with None where a night did not have it."""
    rows: dict[str, list[Square | None]] = {}
    for column, (night, found) in enumerate(zip(nights, troubles, strict=True)):
        anchors = {cell: trouble.anchor for trouble in reversed(found) for cell in trouble.cells}
        for cell, results in night.by_cell().items():
            state: str = cell_status(results)
            if state not in MARKS:
                state = "cancelled"
            elif state in ("built", "reused") and cell in anchors:
                state = "warned"
            rows.setdefault(cell, [None] * len(nights))[column] = Square(state, anchors.get(cell))
    return dict(sorted(rows.items()))


def sources(nights: Sequence[Record]) -> list[SourceRow]:
    """The newest night's sources, each against the night before."""
    earlier = nights[-2].lock.sources if len(nights) > 1 else {}
    rows = []
    for name, source in nights[-1].lock.sources.items() if nights else ():
        before = earlier.get(name)
        compare = compare_url(before, source) if before else None
        rows.append(SourceRow(name, source, commit_url(source), before, compare))
    return rows


def pulls(nights: Sequence[Record]) -> dict[str, list[Pull]]:
    """For each cell, its newest good images, by a name that will not move."""
    newest: dict[JobId, Pull] = {}
    for night in reversed(nights):
        for result in night.images:
            if result.good and result.job_id not in newest:
                dated = [tag for tag in result.tags if tag not in result.moving_tags]
                if name := next(filter(None, [*dated, result.reference, *result.tags]), None):
                    newest[result.job_id] = Pull(result, night, shlex.join(["docker", "pull", name]))
    cells: dict[str, list[Pull]] = {}
    for (cell, _), pull in sorted(newest.items()):
        cells.setdefault(cell, []).append(pull)
    return cells
