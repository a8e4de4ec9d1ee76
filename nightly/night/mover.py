"""Moves the sources and bases of one cell between locks, as holds and bisections do."""

from collections.abc import Callable, Iterable, Mapping

from nightly.config.lock import Hold, Lock, LockedSource
from nightly.config.model import Source
from nightly.plan.model import Job
from nightly.resolve.lock import followers

WithCommit = Callable[[Lock, Mapping[str, Source], str, str | LockedSource], Lock]


def with_holds(view: Lock, held: dict[str, Hold]) -> Lock:
    """A copy of a cell's lock that notes these holds and no others."""
    changed = view.model_copy()
    changed.held = held
    return changed


class Mover:
    """Moves the inputs of one cell's lock. An input is a base, or a source together with those that it pins."""

    def __init__(self, sources: Mapping[str, Source], with_commit: WithCommit) -> None:
        self.sources, self._with_commit = sources, with_commit
        self._fetched: dict[str, Lock] = {}  # so that many cells ask an upstream once

    def with_pins(self, name: str) -> list[str]:
        """An input's name, and then those of the sources that it pins."""
        return [name, *followers(self.sources, name)] if name in self.sources else [name]

    def leaders(self, names: Iterable[str]) -> list[str]:
        """These inputs, less those that one of the others pins."""
        names = list(names)
        pinned = {follower for name in names for follower in self.with_pins(name)[1:]}
        return [name for name in names if name not in pinned]

    def moved(self, old: Lock, new: Lock, job: Job) -> list[str]:
        """The inputs of a job, or of those that it needs, that differ between two locks."""
        used = {*job.locked_bases, *(job.build.inputs.sources if job.build else ())}
        changed = [name for name in (*self.sources, *new.bases) if old.position(name) not in (None, new.position(name))]
        used_and_changed = used.intersection(changed)
        return [name for name in self.leaders(changed) if used_and_changed.intersection(self.with_pins(name))]

    def move(self, start: Lock, end: Lock, inputs: Iterable[str]) -> Lock:
        """The lock `start` with these inputs as they are in `end`."""
        names = {moved for name in inputs for moved in self.with_pins(name)}
        lock = start.model_copy()
        lock.sources = start.sources | {name: source for name, source in end.sources.items() if name in names}
        lock.bases = start.bases | {name: digest for name, digest in end.bases.items() if name in names}
        return lock

    def at_commit(self, view: Lock, name: str, commit: str | LockedSource) -> Lock:
        """The lock with a source at another commit. If that cannot be had, the source is among the lock's errors."""
        asked = repr([name, commit, [view.sources.get(moving) for moving in self.with_pins(name)]])
        if asked not in self._fetched:
            moved = self._with_commit(view, self.sources, name, commit)
            if view.sources.keys() - moved.sources.keys():
                return moved
            self._fetched[asked] = moved
        return self.move(view, self._fetched[asked], [name])

    def rewind(self, view: Lock, old: Lock, inputs: Iterable[str]) -> Lock:
        """The lock with these inputs where an older lock has them, and with today's patches."""
        for leader in self.leaders(inputs):
            for name in self.with_pins(leader):
                if name in old.bases or (name in old.sources and old.sources[name].wheel):  # an index drops wheels
                    view = self.move(view, old, [name])
                elif name in old.sources and view.position(name) not in (None, old.position(name)):
                    view = self.at_commit(view, name, old.sources[name])
        return view
