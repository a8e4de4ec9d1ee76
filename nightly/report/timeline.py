"""What ran when in a night, for the report page."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from nightly.records.record import LANE_PREFIX, Record, Result, Span
from nightly.records.words import check_name
from nightly.report.terminal import slowest_steps

_LONGEST = 8


@dataclass
class Bar:
    """One build or check on a timeline, and the cells that it served."""

    span: Span
    label: str
    mark: str
    cells: list[str] = field(default_factory=list)
    offset: float = 0  # the seconds of work before it

    @property
    def end(self) -> datetime:
        """When it was over."""
        return self.span.started + timedelta(seconds=self.span.seconds)


class Timeline(NamedTuple):
    """What ran when in one night, by builder and lane."""

    night: Record
    start: datetime
    seconds: float  # in which anything ran, so without the hours before a repair
    lanes: dict[str, list[list[Bar]]]  # each in rows, so that no bars overlap
    longest: list[tuple[float, str]]  # steps, shards and checks


def _bars(result: Result) -> Iterator[Bar]:
    for span in result.spans:
        yield Bar(
            span,
            f"{result.image} {result.purpose}".strip(),
            result.status if result.status in ("failed", "cancelled") else "built",
        )
    for check in result.outcomes:
        if check.span and not check.remembered:
            marks = {"passed": "reused", "failed": "failed", "regressed": "warned"}
            yield Bar(check.span, f"{check_name(check)} of {result.image}", marks.get(check.status, "cancelled"))


def _all_bars(night: Record) -> list[Bar]:
    bars: dict[tuple[object, ...], Bar] = {}
    for result in (*night.images, *night.attempts):
        for bar in _bars(result):
            # Cells that share a build carry the same spans, and so do a trial and the result that came of it.
            cells = bars.setdefault((bar.span.lane, bar.span.started, bar.span.seconds, result.key), bar).cells
            cells += {result.cell}.difference(cells)
    shards = []
    for shard in night.shards:
        span = Span(lane=LANE_PREFIX + shard.builder, started=shard.started or night.lock.time, seconds=shard.seconds)
        shards.append(Bar(span, f"shard {shard.index} of {shard.image}", shard.status, [shard.cell]))
    return sorted([*bars.values(), *shards], key=lambda bar: bar.span.started)


def timeline(night: Record) -> Timeline | None:
    """The night's builds, shards and checks, those of its failed attempts too. None if nothing ran."""
    bars = _all_bars(night)
    if not bars:
        return None
    lanes: dict[str, list[list[Bar]]] = {}
    start = end = bars[0].span.started
    idle = timedelta()
    for bar in bars:
        idle += max(timedelta(), bar.span.started - end)
        end, bar.offset = max(end, bar.end), (bar.span.started - start - idle).total_seconds()
        rows = lanes.setdefault(bar.span.lane, [])
        if row := next((row for row in rows if row[-1].end <= bar.span.started), None):
            row.append(bar)
        else:
            rows.append([bar])
    return Timeline(night, start, (end - start - idle).total_seconds() or 1, lanes, _longest(night, bars))


def _longest(night: Record, bars: list[Bar]) -> list[tuple[float, str]]:
    parts = [(seconds, f"{result.image} in {result.cell}: {step}") for seconds, result, step in slowest_steps(night)]
    parts += [(bar.span.seconds, f"{bar.label} in {bar.cells[0]}") for bar in bars]
    return sorted(parts, reverse=True)[:_LONGEST]
