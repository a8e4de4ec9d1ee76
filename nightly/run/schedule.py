"""Scheduling decisions, as pure functions."""

import graphlib
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

N = TypeVar("N", bound=Hashable)


def longest_paths(needs: Mapping[N, Collection[N]], seconds: Mapping[N, float]) -> dict[N, float]:
    """For each node, its own time plus that of the longest chain that waits for it."""
    lengths: dict[N, float] = {}
    after: dict[N, float] = {}
    for node in reversed(list(graphlib.TopologicalSorter(needs).static_order())):
        lengths[node] = seconds.get(node, 0) + after.get(node, 0)
        for need in needs.get(node, ()):
            after[need] = max(after.get(need, 0), lengths[node])
    return lengths


@dataclass(eq=False)
class Wish:
    """A build that waits for a slot."""

    priority: float
    able: Sequence[str]  # builders of its platform
    warm: Collection[str]  # builders that built it last


def assign(wishes: Sequence[Wish], free: Mapping[str, int], limit: int) -> dict[Wish, str]:
    """Highest priority first, on its warm builder if that is free, else on one that the others want least."""
    left = Counter(free)
    wanted = Counter(name for wish in wishes for name in wish.warm)
    granted: dict[Wish, str] = {}
    for wish in sorted(wishes, key=lambda wish: -wish.priority):
        if len(granted) >= limit:
            break
        if options := [name for name in wish.able if left[name] > 0]:
            granted[wish] = min(options, key=lambda name: (name not in wish.warm, wanted[name], -left[name]))
            left[granted[wish]] -= 1
            wanted.subtract(wish.warm)
    return granted


def share(key: str, unfinished: Mapping[str, tuple[int, Collection[str]]], slots: int) -> int:
    """How many builds may run on a builder while this one does, itself included.

    `unfinished` gives each key's count of platforms, and the keys that it waits for, directly or not.
    """
    return max(1, min(slots, sum(count for count, ancestors in unfinished.values() if key not in ancestors)))
