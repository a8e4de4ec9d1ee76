"""What the user asked of a night, as the command line's options say it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nightly.support.errors import UsageError


@dataclass(frozen=True)
class Selection:
    """Which cells and images to work on. The default is all."""

    cells: Sequence[str] | None = None  # globs
    where: Sequence[str] | None = None
    changed_since: str | None = None
    images: Sequence[str] | None = None
    failed: bool = False
    shared: str | None = None  # "only" or "never"


@dataclass(frozen=True)
class LockChoice:
    """Where the lock comes from, and where a copy goes. The default is a new one, of the present heads."""

    file: Path | None = None
    night: str | None = None
    refs: Sequence[str] | None = None  # SOURCE=REF
    date: str | None = None
    output: Path | None = None
    output_bases: bool = True

    def __post_init__(self) -> None:
        if self.file and self.night:
            raise UsageError("give either --lock or --night")


@dataclass(frozen=True)
class Options:
    """How to build and check."""

    force: bool = False
    jobs: int | None = None
    against: str | None = None
    check_reproducible: bool = False


@dataclass(frozen=True)
class Request:
    """All that `build` and `plan` are asked."""

    selection: Selection
    lock: LockChoice
    options: Options
