"""Spreads the compiling of one build over many builders, and decides when that pays.

A shard builds a stage that leaves its part of the objects in the image's caches. The build proper then finds them all.
"""

import contextlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from statistics import mean

from nightly.engine import buildx
from nightly.records.record import KeyParts, Record, Result, Shard
from nightly.support import stop
from nightly.support.errors import logger
from nightly.support.text import counted

# Each shard restores the cache and configures the project anew, which fewer compiles than this do not pay for.
_WORTH_SHARDING = 0.1  # of a build's compiles
_BUILDS_CONSIDERED = 3
# A shard is stopped once it has taken this many times as long as any other, and a little more.
_TIMES_AS_LONG, _SPARE_SECONDS = 2, 60


def is_worth_sharding(tonight: KeyParts, earlier: Sequence[tuple[Result, Record]]) -> bool:
    """Takes the image's earlier builds, newest first, each with its night."""
    if not earlier or not _same_setup(tonight, earlier[0][0].inputs):
        return True  # nothing is cached for this compiler and these flags
    shares = []
    for (result, night), (before, _) in itertools.pairwise(earlier):
        # A cold build says nothing of how much a usual night changes.
        if _same_setup(result.inputs, before.inputs):
            shares.append(_compiled_share(result, night))
    if not earlier[0][0].cache:
        return True  # with another cache than ccache, nothing tells
    return bool(shares) and mean(shares[:_BUILDS_CONSIDERED]) >= _WORTH_SHARDING


def _same_setup(one: KeyParts, other: KeyParts) -> bool:
    def setup(inputs: KeyParts) -> object:
        # An argument often holds the commit, and a changed file in the context seldom reaches the compiler.
        return inputs.bases, inputs.recipe.get("Dockerfile")

    return setup(one) == setup(other)


def _compiled_share(result: Result, night: Record) -> float:
    if not (result.cache and result.cache.hits + result.cache.misses):
        return 0
    in_shards = sum(shard.cache.misses for shard in night.shards if shard.key == result.key and shard.cache)
    return (result.cache.misses + in_shards) / (result.cache.hits + result.cache.misses)


def warn_if_in_vain(result: Result, shards: Sequence[Shard]) -> None:
    """Says so if a build compiled most of what its shards had. Takes any of the night's shards."""
    own = {(shard.platform, shard.index): shard for shard in shards if shard.key == result.key}.values()
    in_shards = sum(shard.cache.misses for shard in own if shard.cache)
    if result.cache and in_shards and result.cache.hits < in_shards / 2 < result.cache.misses:
        logger.warning(
            f"the shards of {result.image} in {result.cell} compiled {counted(in_shards, 'file')}, but its build "
            f"found only {result.cache.hits} in the cache; give both stages the same folders, flags and variables"
        )


def as_shard(request: buildx.BuildRequest, target: str, shard: Shard, night: str) -> buildx.BuildRequest:
    """A build's request, turned into that of one of its shards. It must not overwrite the build's layer cache."""
    args = {**request.args, "SHARD": str(shard.index), "SHARDS": str(shard.count), "SHARD_NIGHT": night}
    request = replace(request, args=args).without("--target", "--cache-to")
    return request.with_flags(f"--target={target}", "--provenance=false")


class CacheLocks:
    """Lets the shards of builds that share a cache go one build after another, so that a common file compiles once."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    @contextlib.contextmanager
    def hold(self, caches: Hashable, on_wait: Callable[[], None]) -> Iterator[None]:
        """Waits until no other build's shards fill these caches."""
        lock = self._locks[caches]
        while not lock.acquire(timeout=stop.TICK):
            on_wait()
            stop.check()
        try:
            yield
        finally:
            lock.release()


class ShardProgress:
    """How one build's shards stand."""

    def __init__(self, count: int, on_step: Callable[[str], None]) -> None:
        self._count, self._on_step = count, on_step
        self._steps: dict[int, str] = {}
        self._started: dict[int, float] = {}
        self._ended: list[Shard] = []

    def count(self, shard: Shard, count: str) -> None:
        """Notes where a shard runs and how far its step has counted, and shows all that run."""
        self._started.setdefault(shard.index, time.monotonic())
        self._steps[shard.index] = f"on {shard.builder} {count}".strip()
        self._show()

    def end(self, shard: Shard) -> None:
        """Notes that a shard has ended, well or not."""
        self._steps.pop(shard.index, None)
        self._ended.append(shard)
        self._show()

    def _show(self) -> None:
        running = [f"{index} {text}" for index, text in sorted(self._steps.items())]
        self._on_step("; ".join([f"shards, {len(self._ended)} of {self._count} ended", *running]))

    def is_slow(self, shard: Shard) -> bool:
        """Whether a shard holds the build up: at least half have ended well, and it has taken far longer than they."""
        times = [other.seconds for other in self._ended if other.status == "built"]
        if 2 * len(times) < self._count:
            return False
        return time.monotonic() - self._started[shard.index] > _TIMES_AS_LONG * max(times) + _SPARE_SECONDS
