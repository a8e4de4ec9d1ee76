"""What a build is asked for, and what comes of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from nightly.plan.model import Build
from nightly.records.record import LANE_PREFIX, CacheCounts, CheckResult, Failure, Shard, Span, Step


class BuiltImage(NamedTuple):
    """An image of this project that exists."""

    digest: str
    own_tag: str


@dataclass(frozen=True)
class BuildOrder:
    """One build, with all that only the moment decides."""

    build: Build
    parents: Mapping[str, BuiltImage]  # the images that it needs
    own_tag: str  # names this key and generation on these parents
    tag: str  # to push it under
    log: Path
    on_step: Callable[[str], None]
    on_wait: Callable[[str], None]
    priority: float = 0
    last_spans: Sequence[Span] = ()  # where and how long its last build ran
    cache_bust: str = ""  # only layers that were built with the same value are reused
    night: str = ""  # its name, which separate runs of the shards have in common
    is_worth_sharding: Callable[[], bool] = lambda: False
    on_shard: Callable[[Shard], None] = lambda shard: None  # one has ended

    @property
    def last_builders(self) -> set[str]:
        """The builders that are likely to have its layers and caches."""
        return {span.lane.removeprefix(LANE_PREFIX) for span in self.last_spans}

    @property
    def last_seconds(self) -> float:
        """How long its last build took."""
        return max((span.seconds for span in self.last_spans), default=0)


@dataclass
class BuildOutcome:
    """A digest, or else a failure with its message."""

    digest: str | None = None
    error: str = ""
    failure: Failure | None = None
    spans: list[Span] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # the list grows until `layer_exports` have ended
    shards: list[Shard] = field(default_factory=list)
    # Uploads of caches, with ccache's counts. They go on in the background, so that what needs the image can start.
    cache_saves: list[Future[list[CacheCounts]]] = field(default_factory=list)
    layer_exports: list[Future[None]] = field(default_factory=list)  # so do those of BuildKit's layer cache


class Builds(Protocol):
    """What makes images."""

    def prepare(self, builds: Collection[Build]) -> None:
        """Gets ready for these builds, and raises for whatever can be known to stop them."""

    def build(self, order: BuildOrder) -> BuildOutcome:
        """Builds and pushes one image."""

    def build_shard(self, order: BuildOrder, index: int, count: int) -> None:
        """Compiles one part of an image into its caches."""

    def count_builders(self, platform: str) -> int:
        """How many builders can build for the platform."""

    def compare_with_rebuild(self, order: BuildOrder, digest: str) -> CheckResult:
        """Builds an image a second time, without caches, and says which files differ."""

    def finish(self) -> None:
        """Waits for the cache uploads that are still under way."""
