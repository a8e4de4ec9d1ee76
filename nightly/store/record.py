"""What a night leaves behind. These models are the stored format and the JSON that `build` prints."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Literal

from pydantic import AwareDatetime, Field

from nightly.config.lock import Lock, LockedSource, Stored, Versioned

Status = Literal["built", "reused", "failed", "rejected", "blocked", "cancelled", "build", "reuse"]
CheckStatus = Literal["passed", "failed", "regressed", "skipped", "blocked", "cancelled"]
# `step` is the code's own fault; the others lie with the machine or a service.
Cause = Literal["step", "network", "memory", "disk", "timeout", "login", "builder", "input", "other"]
LANE_PREFIX = "build:"  # with a builder's name, the lane of a build
Place = tuple[str, str]  # a cell and an image


def now() -> datetime:
    return datetime.now(UTC)


class Failure(Stored):
    cause: Cause
    step: str = ""
    excerpt: str = ""


class Span(Stored):
    """A stretch of time on a builder or in a lane."""

    lane: str
    started: AwareDatetime
    seconds: float


class Metric(Stored):
    name: str
    unit: str
    value: float  # the median of the rounds
    higher_is_better: bool = False
    baseline: float | None = None
    slowdown: float | None = None  # 0.2 is 20% worse; negative is better
    p_value: float | None = None
    regressed: bool = False


class TestCounts(Stored):
    tests: int = 0
    failures: int = 0
    errors: int = 0
    skipped: int = 0


class CheckResult(Stored):
    """Of a check or a benchmark."""

    name: str
    status: CheckStatus
    required: bool = True
    rejects: bool = False
    remembered: bool = False
    reason: str = ""
    excerpt: str = ""
    exit_code: int | None = None
    span: Span | None = None
    log: str | None = None
    stored_log: str | None = None
    out: str | None = None
    junit: TestCounts | None = None
    baseline: str | None = None
    rounds: int = 0
    metrics: list[Metric] = []


class CacheCounts(Stored):
    hits: int
    misses: int


class Inputs(Stored):
    """A key taken apart, so that two builds can be told apart in words."""

    sources: dict[str, LockedSource] = {}
    bases: dict[str, str] = {}  # context name to digest
    needs: dict[str, str] = {}  # image to key
    recipe: dict[str, str] = {}  # "Dockerfile", "arg X" and so on, to a hash


class Result(Stored):
    """Of one image in one cell."""

    cell: str
    image: str
    key: str | None = None
    status: Status = "cancelled"
    reason: str = ""
    digest: str | None = None
    tags: list[str] = []
    seconds: float = 0
    log: str | None = None
    checks: list[CheckResult] = []
    benchmarks: list[CheckResult] = []
    variant: str = ""
    reference: str | None = None  # by digest
    moving_tags: list[str] = []  # those among `tags` that move
    own_tag: str | None = None
    size: int | None = None
    failure: Failure | None = None
    cache: CacheCounts | None = None
    spans: list[Span] = []
    stored_log: str | None = None
    inputs: Inputs = Field(default_factory=lambda: Inputs())
    finished: AwareDatetime | None = None

    @property
    def place(self) -> Place:
        return self.cell, self.image

    @property
    def good(self) -> bool:
        return self.status in ("built", "reused")

    @property
    def outcomes(self) -> list[CheckResult]:
        return [*self.checks, *self.benchmarks]


class Record(Versioned):
    """One run, or all the runs of a night merged."""

    lock: Lock
    images: list[Result] = []
    lanes: dict[str, float] = {}  # wall time in seconds
    warnings: list[str] = []
    running: bool = False
    updated: AwareDatetime = Field(default_factory=now)

    def by_cell(self) -> dict[str, list[Result]]:
        cells: dict[str, list[Result]] = {}
        for result in self.images:
            cells.setdefault(result.cell, []).append(result)
        return cells

    def find(self, place: Place) -> Result | None:
        return next((result for result in self.images if result.place == place), None)


class LastGood(Versioned):
    """The newest result that passed in one place, and how long its last real build took, and where."""

    date: str
    time: AwareDatetime
    result: Result
    spans: list[Span] = []
    written: AwareDatetime | None = None

    @property
    def since(self) -> datetime:
        """A night cannot be younger than its record, whatever its --date said."""
        return min(self.time, self.written or self.time)

    def is_newer_than(self, time: datetime) -> bool:
        """So one mistyped year does not hold the moving tags until that year comes."""
        return (self.time if time > now() else self.since) > time


def cell_status(results: Iterable[Result]) -> Status:
    """The worst status among a cell's images."""
    order: list[Status] = ["failed", "rejected", "blocked", "cancelled", "build", "built", "reuse", "reused"]
    return min((result.status for result in results), key=order.index)


def lane_times(results: Iterable[Result]) -> dict[str, float]:
    """For each lane and builder, how long at least one thing ran in it."""
    spans = [span for result in results for span in (*result.spans, *(c.span for c in result.outcomes)) if span]
    times: dict[str, float] = {}
    busy_until: dict[str, float] = {}
    for span in sorted(spans, key=lambda span: span.started):
        start = max(span.started.timestamp(), busy_until.get(span.lane, 0))
        busy_until[span.lane] = max(start, span.started.timestamp() + span.seconds)
        times[span.lane] = times.get(span.lane, 0) + busy_until[span.lane] - start
    return {lane: round(seconds, 2) for lane, seconds in times.items()}


def merge(lock: Lock, runs: Iterable[Record]) -> Record:
    """The latest word on each place wins, but an interrupted or repeated run of the same key erases nothing."""
    ordered = sorted(runs, key=lambda run: run.updated)
    results: dict[Place, Result] = {result.place: result for run in ordered for result in run.images}
    ended = [r for run in ordered for r in run.images if r.finished and r.key == results[r.place].key]
    latest: dict[Place, Result] = {}
    for result in sorted(ended, key=lambda result: result.finished or lock.time):
        earlier = latest.get(result.place)
        if earlier and (earlier.status, result.status) == ("failed", "blocked"):
            continue  # the failure says more
        if earlier and earlier.digest == result.digest and earlier.spans and not result.spans:
            result = _with_build_of(earlier, result)
        latest[result.place] = result
    images = list((results | latest).values())
    return Record(
        lock=lock,
        images=images,
        lanes=lane_times(images),
        warnings=list(dict.fromkeys(warning for run in ordered for warning in run.warnings)),
        # A killed run never says that it has ended; it has once others have finished its work.
        running=any(run.running and not _overtaken(run, latest) for run in ordered),
        updated=ordered[-1].updated if ordered else lock.time,
    )


def _overtaken(run: Record, latest: Mapping[Place, Result]) -> bool:
    open_places = [result.place for result in run.images if not result.finished]
    ends = [latest[place].finished if place in latest else None for place in open_places]
    return bool(ends) and all(end and end > run.updated for end in ends)


def _with_build_of(earlier: Result, later: Result) -> Result:
    update = {name: getattr(earlier, name) for name in ("seconds", "log", "stored_log", "cache", "spans")}
    if later.good:
        update |= {"status": "built", "reason": earlier.reason if earlier.good else later.reason}
    return later.model_copy(update=update)
