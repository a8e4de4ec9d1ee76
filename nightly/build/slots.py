"""Decides which waiting build gets which builder, as pure functions."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(eq=False)
class WaitingBuild:
    """A build that waits for a slot."""

    priority: float
    able: Sequence[str]  # builders of its platform
    warm: Collection[str]  # builders that built it last


class UnfinishedBuild(NamedTuple):
    """A build that runs or is still to come."""

    platforms: int
    waits_for: Collection[str]  # keys, directly or not


def assign(waiting: Sequence[WaitingBuild], free: Mapping[str, int], limit: int) -> dict[WaitingBuild, str]:
    """Gives out free slots by priority: on a build's warm builder if that is free, else on the least wanted one."""
    left = Counter(free)
    wanted = Counter(name for build in waiting for name in build.warm)
    granted: dict[WaitingBuild, str] = {}
    for build in sorted(waiting, key=lambda build: -build.priority):
        if len(granted) >= limit:
            break
        if options := [name for name in build.able if left[name] > 0]:
            granted[build] = min(options, key=lambda name: (name not in build.warm, wanted[name], -left[name]))
            left[granted[build]] -= 1
            wanted.subtract(build.warm)
    return granted


def share(key: str, unfinished: Mapping[str, UnfinishedBuild], slots: int) -> int:
    """How many builds may run on a builder while the one with this key does, itself included."""
    return max(1, min(slots, sum(build.platforms for build in unfinished.values() if key not in build.waits_for)))
