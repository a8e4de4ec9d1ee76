"""Decides which of the builds that share a cache may compile into it together, so that no object is compiled twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from nightly.plan.traits import Settings


@dataclass(eq=False)
class Sharer:
    """A build, as far as its caches go."""

    caches: tuple[Hashable, ...] = ()
    settings: Settings = frozenset()
    alone: bool = False  # its mount is `sharing=locked` or `private`


@dataclass(eq=False)
class _Turn:
    members: list[Sharer]  # some may still wait for a slot
    running: set[Sharer] = field(default_factory=set)


class Turns:
    """The turns on one builder. A turn is the time in which one build, or a few together, have a cache."""

    def __init__(self) -> None:
        self._turns: dict[Hashable, _Turn] = {}  # by cache
        self._compiled: dict[tuple[Hashable, ...], list[Settings]] = defaultdict(list)

    def admits(self, build: Sharer) -> bool:
        """Says whether each of the build's caches is free, or has a turn that the build belongs to."""
        return all(build in self._turns[cache].members for cache in build.caches if cache in self._turns)

    def new_settings(self, build: Sharer) -> set[str]:
        """Returns the names of the settings whose values no build has compiled into these caches yet."""
        compiled = self._compiled[build.caches]
        return {name for name, _ in build.settings.difference(*compiled)} if compiled else set()

    def start(self, build: Sharer, waiting: Iterable[Sharer], most: int) -> int:
        """Lets an admitted build in, and returns the size of its turn. A new turn takes in others that fit."""
        if not build.caches:
            return 1
        if not (turn := self._turns.get(build.caches[0])):
            turn = _Turn([build])
            for other in waiting:
                if len(turn.members) < most and other is not build and self._fits(other, turn.members):
                    turn.members.append(other)
            self._turns |= dict.fromkeys(build.caches, turn)
        turn.running.add(build)
        return len(turn.members)

    def end(self, build: Sharer, compiled: bool) -> None:
        """Lets a build out, if it is still in. It has `compiled` if all its steps that use the caches ran well."""
        turn = self._turns.get(build.caches[0]) if build.caches else None
        if turn and build in turn.running:
            turn.running.remove(build)
            if compiled:
                self._compiled[build.caches].append(build.settings)
            if not turn.running:
                self._turns = {cache: other for cache, other in self._turns.items() if other is not turn}

    def _fits(self, build: Sharer, members: Sequence[Sharer]) -> bool:
        first = members[0]
        if build.caches != first.caches or build.alone or first.alone:
            return False
        # An object that two builds both need follows from the settings that they have in common. So it is in the
        # cache already if an earlier build had all of those too.
        compiled = self._compiled[build.caches]
        nothing_twice = all(any(build.settings & one.settings <= done for done in compiled) for one in members)
        # They divide the builder between them, which wastes it unless they have about equally much to compile.
        return nothing_twice and self.new_settings(build) == self.new_settings(first)
