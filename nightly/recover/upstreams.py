"""What recovery asks of the upstreams, and how it moves single inputs from one lock to another."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from nightly.config.lock import Lock, LockedSource
from nightly.config.model import Source
from nightly.plan.model import Job
from nightly.resolve import upstream
from nightly.resolve.lock import followers, with_commit
from nightly.resolve.upstream import Commit


class Upstreams(Protocol):
    """The histories of the sources."""

    def with_commit(self, view: Lock, sources: Mapping[str, Source], name: str, commit: str | LockedSource) -> Lock:
        """A cell's lock with one source at that commit, patched as before, and with its pins following."""

    def commits_between(self, url: str, old: str, new: str) -> list[Commit]:
        """The first-parent commits after `old` up to `new`, oldest first."""


class RealUpstreams:
    """The sources' own repositories."""

    with_commit = staticmethod(with_commit)
    commits_between = staticmethod(upstream.commits_between)


def position_of(view: Lock, name: str) -> str | None:
    """The commit of a source, or the digest of a base."""
    return view.sources[name].commit if name in view.sources else view.bases.get(name)


@dataclass(frozen=True)
class Mover:
    """Moves the inputs of one cell's lock. An input is a base, or a source together with those that it pins."""

    sources: Mapping[str, Source]
    upstreams: Upstreams
    _fetched: dict[str, Lock] = field(default_factory=dict)  # so that many cells ask an upstream once

    def with_pins(self, name: str) -> list[str]:
        """An input's name, and then those of the sources that it pins."""
        return [name, *followers(self.sources, name)] if name in self.sources else [name]

    def leaders(self, names: Iterable[str]) -> list[str]:
        """These inputs, less those that one of the others pins."""
        names = list(names)
        pinned = {follower for name in names for follower in self.with_pins(name)[1:]}
        return [name for name in names if name not in pinned]

    def moved(self, old: Lock, new: Lock, jobs: Sequence[Job]) -> list[str]:
        """The inputs of these jobs that differ between two locks."""
        builds = [job.build for job in jobs if job.build]
        used = {name for build in builds for name in (*build.inputs.sources, *build.bases.values())}
        changed = [
            name
            for name in (*self.sources, *new.bases)
            if position_of(old, name) and position_of(old, name) != position_of(new, name)
        ]
        return [name for name in self.leaders(changed) if used.intersection(changed).intersection(self.with_pins(name))]

    def move(self, start: Lock, end: Lock, inputs: Iterable[str]) -> Lock:
        """The lock `start` with these inputs as they are in `end`."""
        names = {moved for name in inputs for moved in self.with_pins(name)}
        sources = start.sources | {name: source for name, source in end.sources.items() if name in names}
        bases = start.bases | {name: digest for name, digest in end.bases.items() if name in names}
        return start.model_copy(update={"sources": sources, "bases": bases})

    def at_commit(self, view: Lock, name: str, commit: str | LockedSource) -> Lock:
        """The lock with a source at another commit. If that cannot be had, the source is among the lock's errors."""
        asked = repr([name, commit, [view.sources.get(moving) for moving in self.with_pins(name)]])
        if asked not in self._fetched:
            moved = self.upstreams.with_commit(view, self.sources, name, commit)
            if not moved.sources.keys() >= view.sources.keys():
                return moved
            self._fetched[asked] = moved
        return self.move(view, self._fetched[asked], [name])

    def rewind(self, view: Lock, old: Lock, inputs: Iterable[str]) -> Lock:
        """The lock with these inputs where an older lock has them, and with today's patches."""
        for name in (moved for leader in self.leaders(inputs) for moved in self.with_pins(leader)):
            if name in old.bases:
                view = self.move(view, old, [name])
            elif name in old.sources and name in view.sources and position_of(old, name) != position_of(view, name):
                view = self.at_commit(view, name, old.sources[name])
        return view
