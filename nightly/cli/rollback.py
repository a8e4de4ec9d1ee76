from typing import Annotated

from typer import Option

from nightly.cli import options as o
from nightly.report import console


def rollback(
    cell: Annotated[list[str], Option("--cell", metavar="GLOB", help="The cells to take back.")],
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    night: Annotated[str | None, Option(metavar="DATE", help="Default: the good night before.")] = None,
    as_json: o.Json = False,
) -> None:
    """Takes the cells' newest images back, and prints what moved."""
    from nightly.recover.rollback import roll_back

    space = o.workspace(config, state, registry, no_push)
    store = space.store.scoped("")
    store.set_clock()
    moves = roll_back(space.planner, store, cell, night)
    if as_json:
        images = [
            {
                "cell": move.restored.result.cell,
                "image": move.restored.result.image,
                "night": move.restored.date,
                "digest": move.restored.result.digest,
                "withdrawn": {"night": move.withdrawn.date, "digest": move.withdrawn.result.digest},
                "tags": move.moved,
                "removed_tags": move.removed,
            }
            for move in moves
        ]
        console.out_json({"format": 1, "images": images})
    else:
        rows = (
            (
                *move.restored.result.job_id,
                move.withdrawn.date,
                move.restored.date,
                ", ".join([*move.moved, *(f"{tag} (removed)" for tag in move.removed)]),
            )
            for move in moves
        )
        console.table(("CELL", "IMAGE", "WITHDRAWN", "BACK TO", "TAGS"), rows)
