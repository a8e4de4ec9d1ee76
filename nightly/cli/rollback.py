from typing import Annotated

from typer import Option

from nightly.cli import options as o
from nightly.report import console


@o.command(example="--cell 'base-*'", without=["scope"])
def rollback(
    space: o.Space,
    *,
    cell: Annotated[list[str], Option("--cell", metavar="GLOB", help="The cells to take back.")],
    night: Annotated[str | None, Option(metavar="DATE", help="Default: the good night before.")] = None,
    as_json: o.Json = False,
) -> None:
    """Take a cell's newest images back."""
    from nightly.recover.rollback import roll_back

    store = space.store.scoped("")  # the real nights, even in a pull request
    store.set_clock()
    images, rows = [], []
    for move in roll_back(space.planner, store, cell, night):
        restored, withdrawn = move.restored, move.withdrawn
        images.append(
            {
                **restored.result.job_id._asdict(),
                "night": restored.date,
                "digest": restored.result.digest,
                "withdrawn": {"night": withdrawn.date, "digest": withdrawn.result.digest},
                "tags": move.moved,
                "removed_tags": move.removed,
            }
        )
        tags = [*move.moved, *(f"{tag} (removed)" for tag in move.removed)]
        rows.append((*restored.result.job_id, withdrawn.date, restored.date, ", ".join(tags)))
    if as_json:
        console.out_json({"format": 1, "images": images})
    else:
        console.table(("CELL", "IMAGE", "WITHDRAWN", "BACK TO", "TAGS"), rows)
