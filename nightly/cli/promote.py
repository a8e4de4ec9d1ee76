from typing import Annotated

from typer import Option

from nightly.cli import options as o
from nightly.report import console


@o.command(example="--night 26122505 --tag '${{ cell }}-stable'", without=["scope"])
def promote(
    space: o.Space,
    *,
    night: Annotated[str, Option(metavar="DATE", help="The night whose images to take.")],
    cell: o.Cells = None,
    tag: Annotated[str | None, Option(metavar="TEMPLATE", help="A further tag, such as '${{ cell }}-stable'.")] = None,
    to: Annotated[str | None, Option(metavar="HOST/PATH", help="Copy the images, with their tags, here.")] = None,
    as_json: o.Json = False,
) -> None:
    """Tag or copy a night's images."""
    from nightly.operate import promote as promoting

    store = space.real_store()
    promoted = promoting.promote(space.project, store, night, cell or (), template=tag, to=to)
    if as_json:
        console.out_json({"format": 1, "night": night, "images": [one._asdict() for one in promoted]})
    else:
        console.table(("CELL", "IMAGE", "TAGS"), ((one.cell, one.image, ", ".join(one.tags)) for one in promoted))
