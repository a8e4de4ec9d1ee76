"""`nightly rollback`, and `nightly resume`, which ends the pause that it begins."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from nightly.cli import options as o
from nightly.report import console

if TYPE_CHECKING:
    from nightly.operate.rollback import Move


@o.command(example="--cell 'base-*'", without=["scope"])
def rollback(
    space: o.Space,
    *,
    cell: Annotated[
        list[str] | None, Option("--cell", metavar="GLOB", help="The cells to take back. Default: the only one.")
    ] = None,
    night: Annotated[str | None, Option(metavar="DATE", help="Default: the good night before.")] = None,
    as_json: o.Json = False,
) -> None:
    """Withdraw a cell's newest images for good, and pause its moving tags."""
    from nightly.notify import webhooks
    from nightly.operate.rollback import roll_back

    store = space.real_store()
    pauses, moves, shortfalls = roll_back(space.planner, store, cell or [space.cell(None)], night)
    webhooks.of_pauses(space.project, store, pauses)
    if as_json:
        images = []
        for move in moves:
            withdrawn = move.left and {"night": move.left.date, "digest": move.left.result.digest}
            images.append({**_as_json(move), "withdrawn": withdrawn, "removed_tags": move.removed})
        console.out_json({"format": 1, "images": images, "warnings": shortfalls})
    else:
        console.table(("CELL", "IMAGE", "WAS AT", "BACK TO", "TAGS"), map(_row, moves))
        console.out("\nEvery image that these cells have had since the night that they are back to is withdrawn.")
        console.out("These cells are paused: their moving tags stay until `nightly resume --cell CELL`.")
    if shortfalls:
        raise Exit(1)


@o.command(example="--cell 'base-*'", without=["scope"])
def resume(
    space: o.Space,
    *,
    cell: Annotated[
        list[str] | None, Option("--cell", metavar="GLOB", help="The cells whose pause to end. Default: the only one.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """End a rollback's pause: the moving tags go to the newest good image."""
    from nightly.notify import webhooks
    from nightly.operate import rollback as recovering

    store = space.real_store()
    pauses, moves, shortfalls = recovering.resume(space.planner, store, cell or [space.cell(None)])
    webhooks.of_pauses(space.project, store, pauses)
    if as_json:
        console.out_json({"format": 1, "images": list(map(_as_json, moves)), "warnings": shortfalls})
    else:
        console.table(("CELL", "IMAGE", "PAUSED AT", "NOW AT", "TAGS"), map(_row, moves))
    if shortfalls:
        raise Exit(1)


def _as_json(move: "Move") -> dict[str, object]:
    result = move.reached.result
    return {**result.job_id._asdict(), "night": move.reached.date, "digest": result.digest, "tags": result.moving_tags}


def _row(move: "Move") -> console.Row:
    tags = [*move.reached.result.moving_tags, *(f"{tag} (removed)" for tag in move.removed)]
    return *move.reached.result.job_id, move.left.date if move.left else "", move.reached.date, ", ".join(tags)
