from typing import Annotated

from typer import Option

from nightly.cli import options as o
from nightly.report import console


def promote(
    night: Annotated[str, Option(metavar="DATE", help="The night whose images to take.")],
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    cell: o.Cells = None,
    tag: Annotated[str | None, Option(metavar="TEMPLATE", help="A further tag, such as '${{ cell }}-stable'.")] = None,
    to: Annotated[str | None, Option(metavar="HOST/PATH", help="Copy the images, with their tags, here.")] = None,
    as_json: o.Json = False,
) -> None:
    """Tags or copies a night's images, and prints where they are now."""
    from nightly.publish import promote as promoting

    space = o.workspace(config, state, registry, no_push)
    store = space.store.scoped("")
    store.set_clock()
    promoted = promoting.promote(space.project, store, night, cell or (), tag, to)
    if as_json:
        console.out_json({"format": 1, "night": night, "images": [one._asdict() for one in promoted]})
    else:
        console.table(("CELL", "IMAGE", "TAGS"), ((one.cell, one.image, ", ".join(one.tags)) for one in promoted))
