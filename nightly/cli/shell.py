import sys
from typing import Annotated

from typer import Argument, Exit, Option

from nightly.cli import options as o
from nightly.report import console


@o.command(example="wheels-cu132 --check gpu")
def shell(
    space: o.Space,
    *,
    cell: o.Cell = None,
    command: Annotated[list[str] | None, Argument(metavar="[-- COMMAND...]", help="Default: a shell.")] = None,
    image: Annotated[str | None, Option(metavar="NAME", help="Default: the first that failed.")] = None,
    check: Annotated[str | None, Option(metavar="NAME", help="Default: the first that failed.")] = None,
    night: Annotated[str | None, Option(metavar="DATE", help="Default: the newest that has the cell.")] = None,
) -> None:
    """Open a shell where a step or a check failed."""
    from nightly.operate.shell import ShellRequest, open_shell

    words = command or []
    after_dashes = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    if cell and after_dashes == [cell, *words]:  # the parser has taken the command's first word for the cell
        cell, words = None, after_dashes
    raise Exit(open_shell(space, ShellRequest(space.cell(cell), image, check, night, words), console.err))
