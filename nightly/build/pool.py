"""The builders of a run, and their slots."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from nightly.config import model
from nightly.engine import buildx
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.log import logger

DEFAULT_JOBS = 2
# Builds that become ready together should compete by priority, not by which thread came first.
_GATHER = 0.05


class NoBuilder(NightlyError):
    """No builder that works can build the platform."""


@dataclass(eq=False)
class WaitingBuild:
    """A build that waits for a slot."""

    priority: float
    able: Sequence[str]  # builders of its platform
    warm: Collection[str]  # builders that built it last
    caches: frozenset[Hashable] = frozenset()


class Slot(NamedTuple):
    """A build's place on a builder."""

    builder: buildx.Builder
    release_caches: Callable[[], None]  # lets the next build have them while this one is pushed


@dataclass
class UnfinishedBuild:
    """A build that runs or is still to come."""

    platforms: int
    waits_for: Collection[str]  # keys, directly or not
    caches: Collection[Hashable] = ()
    queued: bool = False  # it has not started, and there is only one builder on which it can have its caches


def assign(
    waiting: Sequence[WaitingBuild], free: Mapping[str, int], limit: int, holders: Mapping[WaitingBuild, str]
) -> dict[WaitingBuild, str]:
    """Gives out free slots by priority: on a build's warm builder if that is free, else on the least wanted one.

    Builds with a cache in common go in turn on a builder, so that no object is compiled twice. `holders` are the
    builds that have their caches now, with their builders.
    """
    left = Counter(free)
    wanted = Counter(name for build in waiting for name in build.warm)
    granted: dict[WaitingBuild, str] = {}
    for build in sorted(waiting, key=lambda build: -build.priority):
        taken = {name for other, name in {**holders, **granted}.items() if other.caches & build.caches}
        options = [name for name in build.able if left[name] > 0 and name not in taken]
        if options and len(granted) < limit:
            name = min(options, key=lambda name: (name not in build.warm, wanted[name], -left[name]))
            granted[build] = name
            left[name] -= 1
            wanted.subtract(build.warm)
    return granted


def share(key: str, unfinished: Mapping[str, UnfinishedBuild], slots: int) -> int:
    """Returns by how much the build with this key should divide its builder, to leave room for all beside it."""
    mine = unfinished.get(key, UnfinishedBuild(0, ()))
    taken = set(mine.caches)
    not_done_before_its_end = {key}
    for other_key, other in unfinished.items():
        if other.queued and taken.intersection(other.caches):
            not_done_before_its_end.add(other_key)
    count = mine.platforms
    for other_key, other in unfinished.items():
        has_to_wait = not_done_before_its_end.intersection(other.waits_for) or taken.intersection(other.caches)
        if other_key != key and not has_to_wait:
            count += other.platforms
            taken.update(other.caches)
    return max(1, min(count, slots))


class Pool:
    """The builders of a run. Each takes so many builds at once."""

    def __init__(self, settings: model.BuildSettings, jobs: int | None, *, pushes: bool) -> None:
        """Reaches every builder. One that does not answer is left out, as long as another does."""
        members = settings.builders if pushes else ()
        self.limit = jobs or settings.jobs or sum(member.slots for member in members) or DEFAULT_JOBS
        self.builders: dict[str, buildx.Builder] = {}
        self.slots: dict[str, int] = {}
        self._platforms: dict[str, Collection[str]] = {}
        version = stop.spawn(buildx.version)
        try:
            if members:
                self._add_members(members)
            else:
                builder = buildx.inspect(None if pushes else buildx.engine_builder())
                self._add(builder, self.limit, ())  # with no choice, any platform: a recipe may cross-compile
        finally:
            stop.result(version)  # a missing buildx explains any other error
        self._free = dict(self.slots)
        self._running = 0
        self._waiting: dict[WaitingBuild, Future[str]] = {}
        self._cache_holders: dict[WaitingBuild, str] = {}
        self._lock = threading.Lock()
        for builder in self.builders.values():
            _refuse_what_it_cannot_make(builder, settings, pushes=pushes)
            if pushes and not builder.exports_cache:
                logger.warning(
                    f"the builder {builder.name} cannot export a layer cache; turn on Docker's containerd image "
                    "store, or run `docker buildx create --use`"
                )

    def _add(self, builder: buildx.Builder, slots: int, platforms: Collection[str]) -> None:
        self.builders[builder.name] = builder
        self.slots[builder.name] = min(slots, self.limit)
        self._platforms[builder.name] = platforms

    def _add_members(self, members: Collection[model.PoolMember]) -> None:
        def reach(member: model.PoolMember) -> buildx.Builder | NightlyError:
            try:
                return buildx.inspect(member.name)
            except NightlyError as error:
                return error

        answers = stop.in_parallel(reach, members)
        if all(isinstance(answer, NightlyError) for answer in answers):
            raise NightlyError("\n".join(map(str, answers)))
        for member, answer in zip(members, answers, strict=True):
            if isinstance(answer, NightlyError):
                logger.warning(str(answer).partition("\n")[0])
            else:
                self._add(answer, member.slots, member.platforms or answer.platforms[:1])

    def able(self, platform: str) -> list[str]:
        """The builders that can build the platform. Having none is an error."""
        wanted = platform.removesuffix("/v8")
        names = [name for name in list(self.builders) if wanted in (self._platforms[name] or [wanted])]
        if not names:
            raise NoBuilder(f"no working builder builds {platform}; add one under build.builders, with its `platforms`")
        return names

    @contextlib.contextmanager
    def slot(
        self,
        platform: str,
        priority: float,
        warm: Collection[str],
        caches: Collection[Hashable] = (),
        on_wait: Callable[[], None] = lambda: None,
    ) -> Iterator[Slot]:
        """Waits for a free slot on a builder where the build may have its caches, by preference a warm one."""
        granted: Future[str] = Future()
        with self._lock:
            build = WaitingBuild(priority, self.able(platform), warm, frozenset(caches))
            known = dict(self.builders)
            self._waiting[build] = granted
        stop.sleep(_GATHER)
        self._dispatch()
        if not granted.done():
            on_wait()
        name = stop.result(granted)

        def release_caches() -> None:
            with self._lock:
                self._cache_holders.pop(build, None)
            self._dispatch()

        try:
            yield Slot(known[name], release_caches)
        finally:
            with self._lock:
                self._running -= 1
                self._free[name] += 1
            release_caches()

    def _dispatch(self) -> None:
        with self._lock:
            free = {name: self._free[name] for name in self.builders}
            grants = assign(list(self._waiting), free, self.limit - self._running, self._cache_holders)
            for build, name in grants.items():
                self._running += 1
                self._free[name] -= 1
                self._cache_holders[build] = name
                self._waiting.pop(build).set_result(name)

    def drop_if_dead(self, builder: buildx.Builder) -> bool:
        """Takes a builder out of the pool if it no longer answers, and says whether it did."""
        try:
            buildx.inspect(builder.name, timeout=30)
            return False
        except NightlyError:
            with self._lock:
                self.builders.pop(builder.name, None)
                for build in list(self._waiting):
                    if self.builders.keys().isdisjoint(build.able):
                        error = NoBuilder(f"the builder {builder.name} died, and none is left")
                        self._waiting.pop(build).set_exception(error)
            return True


def _refuse_what_it_cannot_make(builder: buildx.Builder, settings: model.BuildSettings, *, pushes: bool) -> None:
    asked = {
        "build.provenance": settings.provenance,
        "build.sbom": settings.sbom,
        "build.compression: zstd": pushes and settings.compression == "zstd",
    }
    wanted = [key for key, is_set in asked.items() if is_set]
    if wanted and not builder.exports_cache:
        raise NightlyError(
            f"{wanted[0]} does not work on Docker's classic image store, which the builder {builder.name} uses; "
            "turn on the containerd image store, or run `docker buildx create --use`"
        )
