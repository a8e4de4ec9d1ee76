"""How a function becomes a command, and the options that several commands take."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from typer import Argument, Option, Typer
from typer.core import TyperGroup

if TYPE_CHECKING:
    from nightly.night.workspace import Workspace

Space: TypeAlias = "Workspace"  # which is too slow to import for `--help`
Command = Callable[..., None]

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

Cell = Annotated[str | None, Argument(metavar="CELL", help="Default: the only one.")]
Cells = Annotated[list[str] | None, Option("--cell", metavar="GLOB", help="Only these cells.")]
Where = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Only cells with this matrix value or variant.")]
Image = Annotated[str | None, Option(metavar="NAME", help="Only this image.")]
ImageNames = Annotated[list[str] | None, Option("--image", metavar="NAME", help="Only this image and its needs.")]
ChangedSince = Annotated[
    str | None, Option(metavar="REF", help="Only cells whose builds or checks differ from that revision's.")
]
Platform = Annotated[str | None, Option(metavar="OS/ARCH", help="Of an image with several. Default: the first.")]
GoodNight = Annotated[str | None, Option(metavar="DATE", help="Default: the last good one.")]
NightCount = Annotated[int, Option(min=1, metavar="N", help="How many nights to show.")]

LockFile = Annotated[Path | None, Option("--lock", metavar="FILE", help="Use this lock.")]
Night = Annotated[str | None, Option(metavar="DATE", help="Use that night's lock; DATE is YYMMDDHH.")]
Refs = Annotated[list[str] | None, Option("--ref", metavar="SOURCE=REF", help="A branch, tag, commit or version.")]
Publish = Annotated[bool, Option("--publish", help="Let a night with --ref, or from a branch, take the real tags.")]
Date = Annotated[str | None, Option(metavar="ISO-TIME", help="The night's time. Default: now; no zone means UTC.")]
LockOutput = Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write the lock here.")]
NoBases = Annotated[bool, Option("--no-bases", help="Leave base digests out of the lock; a build looks them up.")]
Summary = Annotated[Path | None, Option(metavar="FILE", help="Write the result as Markdown, sized for a comment.")]

_TASKS = {
    "Set up a project": ("init", "config", "doctor", "matrix", "schema"),
    "Run a night": ("build", "plan", "resolve", "verdict", "bake"),
    "Find out what happened": ("status", "logs", "shell", "diff", "bisect", "report"),
    "Use and look after images": ("show", "export", "promote", "rollback", "resume", "prune"),
}


class _ByTask(TyperGroup):
    """Lists the commands under what they are for."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for task, names in _TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(name, self.commands[name].short_help) for name in names if name in self.commands])


app = Typer(
    cls=_ByTask,
    name="nightly",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def command(*, example: str, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Makes a function a command, whose help is its docstring.

    A parameter `space` stands for the options of `_workspace`, less those that are named in `without`.
    """

    def register(function: Command) -> Command:
        name, text = function.__name__, function.__doc__
        if "space" in inspect.signature(function).parameters:
            function = taking("space", _workspace, without)(function)
        return app.command(name, help=text, short_help=text, epilog=f"\b\nExample:\n  nightly {name} {example}")(
            function
        )

    return register


def taking(name: str, group: Callable[..., object], without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Gives a command the parameters of `group` as options. It gets what `group` makes of them, as `name`."""
    shared = [option for option in inspect.signature(group).parameters.values() if option.name not in without]

    def decorate(function: Command) -> Command:
        def parsed(**values: Any) -> None:
            values[name] = group(**{option.name: values.pop(option.name) for option in shared})
            function(**values)

        # Typer finds a command's options in its signature.
        own = [option for option in inspect.signature(function).parameters.values() if option.name != name]
        options = [option.replace(kind=option.KEYWORD_ONLY) for option in (*shared, *own)]
        parsed.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
        parsed.__name__, parsed.__doc__ = function.__name__, function.__doc__
        return parsed

    return decorate


def _workspace(
    *,
    config: Configs = None,
    state: StateFolder = DEFAULT_STATE,
    registry: Registry = None,
    no_push: NoPush = False,
    scope: Scope = None,
) -> Space:
    from nightly.night.workspace import Workspace

    return Workspace(config, state, registry, no_push=no_push, scope=scope)


def same_workspace(space: Space, scope: str) -> list[str]:
    """The options that lead another command to this configuration and these records."""
    words = []
    for path in space.configs or ():
        words += ["-c", str(path)]
    if space.state_folder != DEFAULT_STATE:
        words += ["--state", str(space.state_folder)]
    if space.registry:
        words += ["--registry", space.registry]
    if space.no_push:
        words += ["--no-push"]
    if scope:
        words += ["--scope", scope]
    return words
