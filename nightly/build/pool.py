"""The builders of a run, and their slots."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from nightly.build.turns import Sharer, Turns
from nightly.config import model
from nightly.engine import buildx
from nightly.support import stop
from nightly.support.errors import NightlyError
from nightly.support.log import logger


@dataclass(eq=False)
class WaitingBuild:
    """A build that waits for a slot."""

    priority: float
    able: Sequence[str]  # builders of its platform
    warm: Collection[str]  # builders that built it last
    sharer: Sharer = field(default_factory=Sharer)


class Grant(NamedTuple):
    """A slot that a build has been given."""

    builder: str
    together: int  # how many builds have its caches in this turn, itself included


class UnfinishedBuild(NamedTuple):
    """A build that runs or is still to come."""

    platforms: int
    waits_for: Collection[str]  # keys, directly or not
    caches: Collection[Hashable] = ()
    queued: bool = False  # it has not started, and there is only one builder on which it can have its turn


def assign(
    waiting: Sequence[WaitingBuild],
    free: Mapping[str, int],
    limit: int,
    turns: Mapping[str, Turns],
    slots: Mapping[str, int],
) -> dict[WaitingBuild, Grant]:
    """Gives out free slots by priority: on a build's warm builder if that is free, else on the least wanted one.

    A build gets a slot only where it may have its caches, and its turn with them is started there.
    """
    left = Counter(free)
    wanted = Counter(name for build in waiting for name in build.warm)
    granted: dict[WaitingBuild, Grant] = {}
    queue = _in_order(waiting, turns)
    for build in queue:
        if len(granted) >= limit:
            break
        if options := [name for name in build.able if left[name] > 0 and turns[name].admits(build.sharer)]:
            name = min(options, key=lambda name: (name not in build.warm, wanted[name], -left[name]))
            others = (other.sharer for other in queue if other not in granted and name in other.able)
            granted[build] = Grant(name, turns[name].start(build.sharer, others, slots[name]))
            left[name] -= 1
            wanted.subtract(build.warm)
    return granted


def _in_order(waiting: Sequence[WaitingBuild], turns: Mapping[str, Turns]) -> list[WaitingBuild]:
    """Of the builds that share caches, the most unusual goes first, since that lets more of the rest run together."""
    by_priority = sorted(waiting, key=lambda build: -build.priority)
    highest = {build.sharer.caches: build.priority for build in reversed(by_priority) if build.sharer.caches}

    def rank(build: WaitingBuild) -> tuple[float, int]:
        new = min(len(turns[name].new_settings(build.sharer)) for name in build.able)
        return -highest.get(build.sharer.caches, build.priority), -new

    return sorted(by_priority, key=rank)


def share(key: str, unfinished: Mapping[str, UnfinishedBuild], slots: int, together: int = 1) -> int:
    """Returns by how much the build with this key should divide its builder, to leave room for all beside it."""
    mine = set(unfinished[key].caches if key in unfinished else ())
    later = {key, *(other for other, build in unfinished.items() if build.queued and not mine.isdisjoint(build.caches))}
    count = 0
    taken: set[Hashable] = set()
    for _, build in sorted(unfinished.items(), key=lambda item: item[0] != key):
        if later.isdisjoint(build.waits_for) and taken.isdisjoint(build.caches):  # one cache has one turn at a time
            count += build.platforms
            taken.update(build.caches)
    return slots if count >= slots else max(1, count) * together


DEFAULT_JOBS = 2
# Builds that become ready together should compete by priority, not by which thread came first.
_GATHER = 0.05


class NoBuilder(NightlyError):
    """No builder that works can build the platform."""


class Slot(NamedTuple):
    """A build's place on a builder."""

    builder: buildx.Builder
    together: int  # how many builds have its caches in this turn, itself included
    # Lets the next turn start while this build is pushed. It takes whether all steps that use the caches ran well.
    release_caches: Callable[[bool], None]


class Pool:
    """The builders of a run. Each takes so many builds at once."""

    def __init__(self, settings: model.BuildSettings, jobs: int | None, pushes: bool) -> None:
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
        self._waiting: dict[WaitingBuild, Future[Grant]] = {}
        self._turns = {name: Turns() for name in self.builders}
        self._lock = threading.Lock()
        for builder in self.builders.values():
            _refuse_what_it_cannot_make(builder, settings, pushes)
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
        sharer: Sharer | None = None,
        on_wait: Callable[[], None] = lambda: None,
    ) -> Iterator[Slot]:
        """Waits for a free slot on a builder where the build may have its caches, by preference a warm one."""
        granted: Future[Grant] = Future()
        sharer = sharer or Sharer()
        with self._lock:
            known = dict(self.builders)
            self._waiting[WaitingBuild(priority, self.able(platform), warm, sharer)] = granted
        stop.sleep(_GATHER)
        self._dispatch()
        if not granted.done():
            on_wait()
        name, together = stop.result(granted)

        def release_caches(compiled: bool) -> None:
            with self._lock:
                self._turns[name].end(sharer, compiled)
            self._dispatch()

        try:
            yield Slot(known[name], together, release_caches)
        finally:
            with self._lock:
                self._running -= 1
                self._free[name] += 1
            release_caches(False)

    def _dispatch(self) -> None:
        with self._lock:
            if self._running < self.limit:
                free = {name: self._free[name] for name in self.builders}
                grants = assign(list(self._waiting), free, self.limit - self._running, self._turns, self.slots)
                for waiting, grant in grants.items():
                    self._running += 1
                    self._free[grant.builder] -= 1
                    self._waiting.pop(waiting).set_result(grant)

    def drop_if_dead(self, builder: buildx.Builder) -> bool:
        """Takes a builder out of the pool if it no longer answers, and says whether it did."""
        try:
            buildx.inspect(builder.name, timeout=30)
            return False
        except NightlyError:
            with self._lock:
                self.builders.pop(builder.name, None)
                for waiting in [waiting for waiting in self._waiting if not set(waiting.able) & set(self.builders)]:
                    self._waiting.pop(waiting).set_exception(
                        NoBuilder(f"the builder {builder.name} died, and none is left")
                    )
            return True


def _refuse_what_it_cannot_make(builder: buildx.Builder, settings: model.BuildSettings, pushes: bool) -> None:
    asked = {
        "build.provenance": settings.provenance,
        "build.sbom": settings.sbom,
        "build.compression: zstd": pushes and settings.compression == "zstd",
    }
    if not builder.exports_cache and (wanted := [key for key, is_set in asked.items() if is_set]):
        raise NightlyError(
            f"{wanted[0]} does not work on Docker's classic image store, which the builder {builder.name} uses; "
            "turn on the containerd image store, or run `docker buildx create --use`"
        )
