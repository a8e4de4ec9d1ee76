"""Decides which waiting build gets which builder, as pure functions."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(eq=False)
class WaitingBuild:
    """A build that waits for a slot."""

    priority: float
    able: Sequence[str]  # builders of its platform
    warm: Collection[str]  # builders that built it last
    caches: Collection[Hashable] = ()  # on one builder, one build at a time compiles into each


class UnfinishedBuild(NamedTuple):
    """A build that runs or is still to come."""

    platforms: int
    waits_for: Collection[str]  # keys, directly or not
    caches: Collection[Hashable] = ()


def assign(
    waiting: Sequence[WaitingBuild], free: Mapping[str, int], limit: int, in_use: Collection[tuple[str, Hashable]] = ()
) -> dict[WaitingBuild, str]:
    """Gives out free slots by priority: on a build's warm builder if that is free, else on the least wanted one.

    `in_use` pairs builders with the caches that a build is compiling into there. Two builds that did so at once would
    both compile every object that they have in common.
    """
    taken = set(in_use)
    left = Counter(free)
    wanted = Counter(name for build in waiting for name in build.warm)
    granted: dict[WaitingBuild, str] = {}
    for build in sorted(waiting, key=lambda build: -build.priority):
        if len(granted) >= limit:
            break
        options = [name for name in build.able if left[name] > 0 and all((name, c) not in taken for c in build.caches)]
        if options:
            granted[build] = min(options, key=lambda name: (name not in build.warm, wanted[name], -left[name]))
            left[granted[build]] -= 1
            wanted.subtract(build.warm)
            taken.update((granted[build], cache) for cache in build.caches)
    return granted


def share(key: str, unfinished: Mapping[str, UnfinishedBuild], slots: int) -> int:
    """How many builds may run on a builder while the one with this key does, itself included."""
    count = 0
    taken: set[Hashable] = set()
    for _, build in sorted(unfinished.items(), key=lambda item: item[0] != key):
        if key not in build.waits_for and taken.isdisjoint(build.caches):  # builds with one cache take turns
            count += build.platforms
            taken.update(build.caches)
    return max(1, min(slots, count))
