"""Upstreams in memory, whose commits are numbered as `MemoryProject.lock` numbers them."""

from collections import defaultdict
from collections.abc import Mapping

from nightly.config.lock import Lock, LockedSource
from nightly.config.model import Source
from nightly.resolve.upstream import Commit
from nightly.support.text import fingerprint


def commit_id(source: str, version: int) -> str:
    """The id of a source's commit with that number."""
    return fingerprint([source, version], 40)


class MemoryUpstreams:
    """What recovery asks of the upstreams, without git, pins or patches. A source's URL must end in its name."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[str, int]] = defaultdict(dict)

    def number(self, source: str, commit: str) -> int:
        """The number of one of the source's commits."""
        known = self._numbers[source]
        while commit not in known:
            known[commit_id(source, len(known))] = len(known)
        return known[commit]

    def with_commit(self, view: Lock, sources: Mapping[str, Source], name: str, commit: str | LockedSource) -> Lock:
        moved = LockedSource(git=sources[name].git, commit=commit if isinstance(commit, str) else commit.commit)
        return view.model_copy(update={"sources": view.sources | {name: moved}})

    def commits_between(self, url: str, old: str, new: str) -> list[Commit]:
        source = url.rpartition("/")[2]
        numbers = range(self.number(source, old) + 1, self.number(source, new) + 1)
        return [Commit(commit_id(source, number), f"Commit {number}") for number in numbers]
