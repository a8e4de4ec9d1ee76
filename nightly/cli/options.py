"""Options that several commands take."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

if TYPE_CHECKING:
    from nightly.night.workspace import Workspace

T = TypeVar("T")

DEFAULT_STATE = Path(".nightly")

Configs = Annotated[
    list[Path] | None,
    Option("-c", "--config", metavar="FILE", help="Later ones override earlier ones. Also NIGHTLY_CONFIG."),
]
StateFolder = Annotated[Path, Option("--state", envvar="NIGHTLY_STATE", metavar="DIR", help="For logs and checkouts.")]
Registry = Annotated[str | None, Option(envvar="NIGHTLY_REGISTRY", metavar="HOST/PATH", help="Replaces `registry`.")]
NoPush = Annotated[bool, Option("--no-push", help="Use the local engine and the state folder, not the registry.")]
Scope = Annotated[
    str | None,
    Option(envvar="NIGHTLY_SCOPE", metavar="NAME", help="Keep apart from the real nights. In a pull request: pr-N."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]

Cells = Annotated[list[str] | None, Option("--cell", metavar="GLOB", help="Only these cells.")]
Where = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Only cells with this matrix value or variant.")]
ImageNames = Annotated[list[str] | None, Option("--image", metavar="NAME", help="Only this image and its needs.")]
ChangedSince = Annotated[
    str | None, Option(metavar="REF", help="Only cells whose builds or checks differ from that revision's.")
]

LockFile = Annotated[Path | None, Option("--lock", metavar="FILE", help="Use this lock.")]
Night = Annotated[str | None, Option(metavar="DATE", help="Use that night's lock; DATE is YYMMDDHH.")]
Refs = Annotated[list[str] | None, Option("--ref", metavar="SOURCE=REF", help="A branch, tag, commit or version.")]
Date = Annotated[str | None, Option(metavar="ISO-TIME", help="The night's time. Default: now; no zone means UTC.")]
LockOutput = Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write the lock here.")]
NoBases = Annotated[bool, Option("--no-bases", help="Leave base digests out of the lock; a build looks them up.")]
Summary = Annotated[Path | None, Option(metavar="FILE", help="Write the result as Markdown, sized for a comment.")]


def taking(options: type[T]) -> Callable[[Callable[[T], None]], Callable[..., None]]:
    """Lets several commands share a dataclass of options: its fields become theirs, and they get it filled in."""

    def decorate(command: Callable[[T], None]) -> Callable[..., None]:
        def parsed(**values: Any) -> None:
            command(options(**values))

        parsed.__signature__ = inspect.signature(options)  # type: ignore[attr-defined]
        return parsed

    return decorate


def workspace(
    config: list[Path] | None, state: Path, registry: str | None, no_push: bool = False, scope: str | None = None
) -> "Workspace":
    """The workspace that the common options name."""
    from nightly.night.workspace import Workspace

    return Workspace(config, state, registry, no_push, scope)
