"""The builders of a run, and their slots."""

import contextlib
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

from nightly.config import model
from nightly.engine import buildx
from nightly.engine.progress import Diagnosis
from nightly.support import stop
from nightly.support.errors import NightlyError, logger, only_warning
from nightly.support.stop import Once

DEFAULT_JOBS = 2
# Builds that become ready together should compete by priority, not by which thread came first.
_GATHER = 0.05


class NoBuilder(NightlyError):
    """No builder that works can build the platform."""

    cause = "builder"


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
        self.builders: dict[str, buildx.Builder] = {}
        self.slots: dict[str, int] = {}
        self.problems: dict[str, str] = {}  # why each member was left out
        self._platforms: dict[str, Collection[str]] = {}
        self._members: dict[str, model.PoolMember | None] = {}  # of each builder; None stands for the current one
        self._busy: Counter[str] = Counter()  # the slots in use on each builder
        self._jobs = jobs or settings.jobs
        self._settings = tempfile.TemporaryDirectory(prefix="nightly-buildx-")
        self._dead: set[str] = set()
        self._dropped: Once[None] = Once()
        version = stop.spawn(buildx.version)
        try:
            if members:
                self._add_members(members)
            else:
                self._add(None, buildx.reach(None if pushes else buildx.engine_builder(), self._settings.name))
        finally:
            stop.result(version)  # a missing buildx explains any other error
        self.limit = self._jobs or sum(self.slots.values())
        self._waiting: dict[WaitingBuild, Future[buildx.Builder]] = {}
        self._cache_holders: dict[WaitingBuild, str] = {}
        self._lock = threading.Lock()
        for builder in self.builders.values():
            _refuse_what_it_cannot_make(builder, settings, pushes=pushes)
            if pushes and not builder.exports_cache:
                logger.warning(
                    f"the builder {builder.name} cannot export a layer cache; turn on Docker's containerd image "
                    "store, or run `docker buildx create --use`"
                )

    def _add(self, member: model.PoolMember | None, builders: Iterable[buildx.Builder]) -> None:
        slots = member.slots if member else self._jobs or DEFAULT_JOBS
        for builder in builders:
            if builder.name not in self._members:
                self._members[builder.name] = member
                self.slots[builder.name] = min(slots, self._jobs or slots)
                # With no choice, any platform: a recipe may cross-compile.
                self._platforms[builder.name] = (member.platforms or builder.platforms[:1]) if member else ()
                self.builders[builder.name] = builder

    def _add_members(self, members: Collection[model.PoolMember]) -> None:
        def reach(member: model.PoolMember) -> list[buildx.Builder]:
            try:
                return buildx.reach(member.name, self._settings.name)
            except NightlyError as error:
                self.problems[member.name] = str(error)
                return []

        for member, builders in zip(members, stop.in_parallel(reach, members, len(members)), strict=True):
            self._add(member, builders)
        if not self.builders:
            raise NightlyError("\n".join(self.problems.values()))
        for problem in self.problems.values():
            logger.warning(problem.partition("\n")[0])

    def one_of_each(self) -> list[buildx.Builder]:
        """A builder for each member of the pool. A member's pods are all alike."""
        return list({self._members[name]: builder for name, builder in self.builders.items()}.values())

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
        granted: Future[buildx.Builder] = Future()
        with self._lock:
            build = WaitingBuild(priority, self.able(platform), warm, frozenset(caches))
            self._waiting[build] = granted
        stop.sleep(_GATHER)
        self._dispatch()
        if not granted.done():
            on_wait()
        builder = stop.result(granted)

        def release_caches() -> None:
            with self._lock:
                self._cache_holders.pop(build, None)
            self._dispatch()

        try:
            yield Slot(builder, release_caches)
        finally:
            with self._lock:
                self._busy[builder.name] -= 1
            release_caches()

    def _dispatch(self) -> None:
        with self._lock:
            free = {name: self.slots[name] - self._busy[name] for name in self.builders.keys() - self._dead}
            grants = assign(list(self._waiting), free, self.limit - self._busy.total(), self._cache_holders)
            for build, name in grants.items():
                self._busy[name] += 1
                self._cache_holders[build] = name
                self._waiting.pop(build).set_result(self.builders[name])

    def drop_if_it_died(self, builder: buildx.Builder, diagnosis: Diagnosis) -> bool:
        """After a failed build, takes its builder out of the pool if that no longer answers. Says whether it did."""
        if diagnosis.cause == "step":
            return False
        if builder.name not in self._dead and not buildx.is_dead(builder):
            return False
        self._dead.add(builder.name)
        self._dropped(builder.name, lambda: self._drop(builder))
        return True

    def _drop(self, builder: buildx.Builder) -> None:
        """Kubernetes starts another pod, or this one again, which then takes its place."""
        member, successors = self._members[builder.name], []
        if builder.pod:
            with only_warning(f"replace the builder {builder.name}"):
                successors = buildx.reach(builder.name.partition("/")[0], self._settings.name)
        with self._lock:
            self.builders.pop(builder.name)
            self._add(
                member, [replace(one, name=f"{one.name}+") if one.name == builder.name else one for one in successors]
            )
            for build in list(self._waiting):
                if builder.name in build.able:
                    build.able = [*build.able, *(name for name in self.builders if self._members[name] is member)]
                if self.builders.keys().isdisjoint(build.able):
                    error = NoBuilder(f"the builder {builder.name} died, and none is left")
                    self._waiting.pop(build).set_exception(error)
        self._dispatch()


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
