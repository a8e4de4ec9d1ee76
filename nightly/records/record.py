"""What a night leaves behind. These models are the stored format and the JSON that `build` prints."""

import functools
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from pydantic import AwareDatetime, ConfigDict, Field

from nightly.config.lock import Hold, IfUsed, Lock, LockedSource, Stored, Versioned, night_name
from nightly.support.clock import TOLERANCE, now
from nightly.support.errors import Cause
from nightly.support.text import fingerprint

Status = Literal["built", "reused", "failed", "rejected", "blocked", "cancelled", "paused", "build", "reuse"]
CheckStatus = Literal["passed", "failed", "regressed", "skipped", "blocked", "cancelled", "unchecked"]
Purpose = Literal["", "refresh", "hold", "bisect", "parent"]  # why an image that gets no tag was tried
LANE_PREFIX = "build:"  # with a builder's name, the lane of a build
REPRODUCIBLE = "reproducible"  # the name of the check that --check-reproducible adds
WITHDRAWN = "a rollback withdrew this image; a new commit, or --force, builds another"
LISTED_TESTS = 1000
_NAMED, _NAME_WIDTH = 3, 150
PRESUMED_DEAD = timedelta(days=2)  # a run that has written nothing for this long was killed


class JobId(NamedTuple):
    """Names a job: one image in one cell."""

    cell: str
    image: str


class Failure(Stored):
    """Why an image did not build."""

    cause: Cause
    step: str = ""
    excerpt: str = ""


class Span(Stored):
    """A stretch of time on a builder or in a lane."""

    lane: str
    started: AwareDatetime
    seconds: float


class Step(Stored):
    """One step of a build, and how long it ran."""

    name: str
    seconds: float = 0
    cached: bool = False  # it came from the layer cache


class Metric(Stored):
    """One number that a benchmark measures, beside its baseline's."""

    name: str
    unit: str
    value: float  # the median of the rounds
    higher_is_better: bool = False
    baseline: float | None = None
    slowdown: float | None = None  # 0.2 is 20% worse; negative is better
    p_value: float | None = None
    regressed: bool = False


class TestCounts(Stored):
    """What a check's JUnit files add up to."""

    tests: int = 0
    failures: int = 0
    errors: int = 0
    skipped: int = 0
    # Ids, as `classname::name`. Each list has at most LISTED_TESTS, so that a record stays quick to read.
    failed_tests: list[str] = []
    newly_failed: list[str] = []  # that do not fail in the last good image
    fixed: list[str] = []  # that fail there, and no longer do
    known_failures: int = 0  # that fail there too
    missing: int = 0  # that passed there, and are now absent or skipped


def name_some(tests: Sequence[str]) -> str:
    """The first few tests, in a line."""
    named = ", ".join(test if len(test) <= _NAME_WIDTH else f"{test[:_NAME_WIDTH]}..." for test in tests[:_NAMED])
    return f"{named} and {len(tests) - _NAMED} more" if tests[_NAMED:] else named


class CheckResult(Stored):
    """The verdict of one check or benchmark."""

    name: str
    status: CheckStatus
    required: bool = True
    rejects: bool = False
    remembered: bool = False
    platform: str | None = None  # for an image of several
    lane: str | None = None
    flaky: bool = False  # it passed, but not on the first try
    reason: str = ""
    excerpt: str = ""
    exit_code: int | None = None
    cause: Cause | None = None  # `memory` or `timeout`, if it failed for lack of that
    span: Span | None = None
    log: str | None = None
    stored_log: str | None = None
    out: str | None = None
    junit: TestCounts | None = None
    fail_on: str = "any"
    baseline: str | None = None
    rounds: int = 0
    metrics: list[Metric] = []

    @property
    def new_failures(self) -> list[str]:
        """The tests that it failed for, if it is judged by its tests."""
        return self.junit.newly_failed if self.junit and self.fail_on == "new-failures" else []

    def ran_in(self, lane: str) -> bool:
        """Whether this verdict comes from that lane, as far as it says."""
        return not self.span or self.span.lane == lane

    def is_same_check(self, failure: "CheckResult") -> bool:
        """Whether a failure is one of this check, in this lane. Earlier releases did not store the lane."""
        return self.name == failure.name and (not self.lane or failure.ran_in(self.lane))


class CacheCounts(Stored):
    """The compiler cache's hits and misses in one build."""

    hits: int
    misses: int


class Shard(Stored):
    """What became of one part of a build's compiling."""

    cell: str
    image: str
    key: str
    platform: str
    index: int
    count: int
    status: Literal["built", "failed"] = "built"
    reason: str = ""
    builder: str = ""
    started: AwareDatetime | None = None
    seconds: float = 0
    cache: CacheCounts | None = None
    log: str | None = None


class KeyParts(Stored):
    """A key taken apart, so that two builds can be told apart in words."""

    sources: dict[str, LockedSource] = {}
    bases: dict[str, str] = {}  # context name to digest
    needs: dict[str, str] = {}  # image to key
    recipe: dict[str, str] = {}  # "Dockerfile", "arg X" and so on, to a hash
    # These two are in no key, and only explain a change.
    files: dict[str, dict[str, str]] = {}  # for each context among `recipe`, a hash of each file
    shipped: str | None = None  # a hash of what came with nightly, if the image's recipe did


class Culprit(Stored):
    """What a night's own bisection found to have broken an image."""

    kind: str
    message: str
    source: str | None = None
    commit: str | None = None
    subject: str | None = None
    link: str | None = None
    revert: str | None = None  # the line for the source's `patches`
    candidates: list[str] = []
    packages: list[str] = []
    tests: list[str] = []  # that it broke
    others: list["Culprit"] = []  # of the same check's other tests

    @property
    def identity(self) -> str:
        """Equal for the same findings."""
        return " ".join(one.commit or one.message for one in (self, *self.others))

    def lines(self) -> list[str]:
        """Says what broke the image, where to read about it, and how to build on without it."""
        lines = [f"culprit: {self.message}", self.subject and f"subject: {self.subject}", self.link]
        if self.tests:
            lines.append(f"it broke: {name_some(self.tests)}")
        lines += [f"candidate: {commit}" for commit in self.candidates]
        lines += [f"changed package: {change}" for change in self.packages]
        if self.revert:
            lines.append(f"to build the head without it, add to the `patches` of {self.source}: {self.revert}")
        for other in self.others:
            lines += other.lines()
        return [line for line in lines if line]


class Generation(Stored):
    """Names one taking of an image's downloads. Builds reuse only the layers of their own generation."""

    model_config = ConfigDict(frozen=True)

    name: str = ""  # empty for an image's first
    night: str

    @classmethod
    def of_refresh(cls, night: str) -> "Generation":
        """The same on every machine, so that cells which share an image share its refresh."""
        return cls(name=f"g{night}", night=night)

    @classmethod
    def of_force(cls, night: str, moment: datetime) -> "Generation":
        """Later than the night's refresh, and than each earlier force."""
        return cls(name=f"g{night}f{round(moment.timestamp() * 1000):x}", night=night)

    @property
    def suffix(self) -> str:
        """Its part of an own tag. The generations of earlier releases, whose names are hex digits, had none."""
        return f"-{self.name}" if self.name.startswith("g") else ""

    @property
    def is_forced(self) -> bool:
        """Whether --force began it."""
        return "f" in self.suffix

    @property
    def rank(self) -> tuple[str, str]:
        """Sorts generations from the oldest to the newest."""
        return self.suffix, self.night


class Parent(Stored):
    """An image of the project that another is built on."""

    digest: str
    own_tag: str
    untested: list[CheckResult] = []


class Result(Stored):
    """What became of one image in one cell."""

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
    withheld_tags: list[str] = []  # its moving tags that stayed with another image, as in a pause
    paused: str | None = None  # the night that a rollback has paused its cell at
    own_tag: str | None = None
    cache_bust: str = ""  # the name of its generation,
    refreshed: str | None = None  # and that one's night
    parents: dict[str, Parent] = {}  # all that is under it, by image, once they exist
    parent_generations: dict[str, Generation] = {}
    locked_bases: dict[str, str] | None = None  # by reference, with those of its parents
    revived: bool = False  # --force has brought its commits back after a rollback
    purpose: Purpose = ""
    cases: list[str] = []  # the bisections of its failure
    size: int | None = None
    pull: int | None = None  # the bytes that a machine with the last good image must fetch
    failure: Failure | None = None
    held: dict[str, Hold] = {}  # by source or base
    culprit: Culprit | None = None
    cache: CacheCounts | None = None
    spans: list[Span] = []
    steps: list[Step] = []
    stored_log: str | None = None
    inputs: KeyParts = Field(default_factory=KeyParts)
    finished: AwareDatetime | None = None

    def end(self, status: Status, reason: str, failure: Failure | None = None) -> None:
        """Sets what became of the image, and why."""
        self.status, self.reason, self.failure = status, reason, failure

    def end_withdrawn(self) -> None:
        """Says that a rollback stands in the way. In a pause, having nothing new is as expected."""
        self.end("paused" if self.paused else "rejected", WITHDRAWN)

    def take_build_of(self, other: "Result") -> None:
        """Takes the times, counts and logs of the result whose run built this image."""
        self.seconds, self.spans, self.cache = other.seconds, other.spans, other.cache
        self.log, self.stored_log, self.steps = other.log, other.stored_log, other.steps

    @property
    def job_id(self) -> JobId:
        """The job that this is the result of."""
        return JobId(self.cell, self.image)

    @property
    def generation(self) -> Generation:
        """The taking of downloads that it was built with."""
        return Generation(name=self.cache_bust, night=self.refreshed or "")

    @property
    def generations(self) -> dict[str, Generation]:
        """Its own generation and its parents', by image."""
        return self.parent_generations | {self.image: self.generation}

    def lineage(self) -> dict[str, Parent]:
        """Its image and all under it, as the `parents` of what is built on it."""
        itself = Parent(digest=self.digest or "", own_tag=self.own_tag or "", untested=self.untested)
        return self.parents | {self.image: itself}

    @property
    def commits_mark(self) -> str:
        """What a rollback withdraws so that this job never has this combination of commits again."""
        contents = {name: source.content_id for name, source in sorted(self.inputs.sources.items())}
        return f"commits-{fingerprint([self.cell, self.image, contents])}"

    @property
    def generation_marks(self) -> set[str]:
        """What a rollback withdraws so that this cell never has its generation again, or one of its parents'."""
        return {generation_mark(JobId(self.cell, image), one) for image, one in self.generations.items()}

    @property
    def marks(self) -> set[str]:
        """All that a rollback of this image withdraws, unless the image that it goes back to has it too."""
        marks = {self.digest, self.own_tag, self.commits_mark, generation_mark(self.job_id, self.generation)}
        return set(filter(None, marks))

    @property
    def good(self) -> bool:
        """Whether the image passed and was published."""
        return self.status in ("built", "reused")

    @property
    def worked(self) -> bool:
        """Whether a build or a check ran for it, or began to."""
        return bool(self.log or any(outcome.span for outcome in self.outcomes))

    @property
    def ended_well(self) -> bool:
        """Whether nothing is wrong: the image is good, or its cell is paused and has nothing new to build."""
        return self.good or self.status == "paused"

    @property
    def dated_tags(self) -> list[str]:
        """Those among `tags` that do not move."""
        return [tag for tag in self.tags if tag not in self.moving_tags]

    @property
    def stalled(self) -> dict[str, str]:
        """The sources whose newer wheels no longer arrive, each with the reason."""
        return {name: source.stalled for name, source in self.inputs.sources.items() if source.stalled}

    @property
    def untested(self) -> list[CheckResult]:
        """The required checks that did not run, which `allow-skip` let pass."""
        skipped = [outcome for outcome in self.outcomes if outcome.status in ("skipped", "unchecked")]
        return [outcome for outcome in skipped if outcome.required and self.good]

    @property
    def outcomes(self) -> list[CheckResult]:
        """The verdicts of the checks and the benchmarks."""
        return [*self.checks, *self.benchmarks]


def generation_mark(job_id: JobId, generation: Generation) -> str:
    """What a rollback withdraws so that a job never has this generation again."""
    return f"generation-{_fingerprint_of(*job_id, generation.name)}"


@functools.lru_cache(4096)  # a history asks for the same few many times over
def _fingerprint_of(*words: str) -> str:
    return fingerprint(words)


class Record(Versioned):
    """One run, or all the runs of a night merged."""

    lock: Lock
    images: list[Result] = []
    attempts: list[Result] = []  # all else that was tried: trials, and results that later ones replaced
    shards: list[Shard] = []
    lanes: dict[str, float] = {}  # wall time in seconds
    warnings: list[str] = []
    running: bool = False
    run: str = ""  # the same in each edition of one run's document
    amends: bool = False  # only earlier releases set it, and nothing reads it
    updated: AwareDatetime = Field(default_factory=now)

    def is_alive(self, at: datetime) -> bool:
        """Whether the run has neither ended nor been silent for too long."""
        return self.running and at - self.updated < PRESUMED_DEAD

    @property
    def results(self) -> list[Result]:
        """The results of the attempts, and then each job's own."""
        return [*self.attempts, *self.images]

    def by_cell(self) -> dict[str, list[Result]]:
        """The results, grouped by cell."""
        cells: dict[str, list[Result]] = {}
        for result in self.images:
            cells.setdefault(result.cell, []).append(result)
        return cells

    def find(self, job_id: JobId) -> Result | None:
        """The result of one job, if the record has it."""
        return next((result for result in self.images if result.job_id == job_id), None)


class LastGood(Versioned):
    """A job's newest result that passed, and where and how long its last real build ran."""

    date: str
    time: AwareDatetime
    result: Result
    spans: list[Span] = []
    written: AwareDatetime | None = None
    forced: IfUsed[Generation | None] = None  # a --force that passed beside its run, for later builds to start from

    @classmethod
    def of(cls, lock: Lock, result: Result, written: datetime | None) -> "LastGood":
        """A night's result that passed. Its `tags` are the dated ones, and it has all the moving tags due to it."""
        result = result.model_copy()
        result.tags, result.moving_tags = result.dated_tags, [*result.moving_tags, *result.withheld_tags]
        result.withheld_tags, result.paused = [], None
        return cls(date=lock.date, time=lock.time, result=result, spans=result.spans, written=written)

    @property
    def digest(self) -> str:
        """The image."""
        return self.result.digest or ""

    @property
    def identity(self) -> tuple[JobId, str, str]:
        """Equal for two copies of one job's image of one night."""
        return self.result.job_id, self.date, self.digest

    @property
    def refreshed(self) -> str:
        """The night in which its downloads were last taken anew. Where no record says, that of its build."""
        return self.result.refreshed or min([self.date, *(night_name(span.started) for span in self.spans)])

    @property
    def since(self) -> datetime:
        """The night's time, or the time of writing if --date lay in the future."""
        return min(self.time, self.written or self.time)

    def outranks(self, other: "LastGood") -> bool:
        """Whether this is of a newer night than the other, or of the same night and forced or published later."""
        if self.has_wrong_clock != other.has_wrong_clock:
            return other.has_wrong_clock
        if self.time == other.time:
            return self._rank_in_night > other._rank_in_night
        if min(self.time, other.time) > now():
            return self.time > other.time
        return self.since > other.since  # so a mistyped year does not outrank the real nights

    @property
    def _rank_in_night(self) -> tuple[str, datetime]:
        forces = (one.name for one in self.result.generations.values() if one.is_forced and one.night == self.date)
        return max(forces, default=""), self.written or self.time

    @property
    def has_wrong_clock(self) -> bool:
        """Whether it claims to have been written in the future, so that its age is unknown."""
        return bool(self.written and self.written > now() + 10 * TOLERANCE)
