"""Decides which waiting build gets which builder, and how much of it."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nightly.build.turns import Sharer, Turns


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
