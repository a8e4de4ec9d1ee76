"""What the user asked of a night, as the options say it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nightly.attempt.model import Options
from nightly.support.errors import UsageError
from nightly.support.text import fingerprint


@dataclass(frozen=True)
class Selection:
    """Which cells and images to work on. The default is all."""

    cells: Sequence[str] | None = None  # globs
    where: Sequence[str] | None = None
    changed_since: str | None = None
    images: Sequence[str] | None = None
    failed: bool = False
    shared: str | None = None  # "only" or "never"
    shard: tuple[int, int] | None = None  # build only this one of so many


@dataclass(frozen=True)
class LockChoice:
    """Where the lock comes from, and where a copy goes. The default is a new one, of the present heads."""

    file: Path | None = None
    night: str | None = None
    refs: Sequence[str] | None = None  # SOURCE=REF
    date: str | None = None
    output: Path | None = None
    output_bases: bool = True
    publish: bool = False  # what is only a trial by default takes the real tags

    def __post_init__(self) -> None:
        if self.file and self.night:
            raise UsageError("give either --lock or --night")

    @property
    def trial(self) -> str:
        """The scope of a new night with these refs. Their commits may be unreviewed, so it is no real night."""
        return f"ref-{fingerprint(sorted(self.refs), 8)}" if self.refs and not self.publish else ""


@dataclass(frozen=True)
class Request:
    """All that `build` and `plan` are asked."""

    selection: Selection
    lock: LockChoice
    options: Options

    @property
    def is_repair(self) -> bool:
        """Whether it takes up a recorded night, and does not begin a new one."""
        return bool(self.lock.night or self.selection.failed)

    @property
    def wants_these_commits(self) -> bool:
        """Whether it asks for certain commits, and so gets those or their failure, and no hold."""
        is_replay = self.lock.night and not self.selection.failed
        return bool(self.lock.refs or is_replay or self.options.force)
