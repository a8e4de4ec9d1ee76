from typing import Annotated

from typer import Option

from nightly.cli import options as o
from nightly.report import console


@o.command(example="--night 26122505 --tag '${{ cell }}-stable'", without=["scope"])
def promote(
    space: o.Space,
    *,
    night: o.GoodNight = None,
    cell: o.Cells = None,
    image: Annotated[list[str] | None, Option("--image", metavar="NAME", help="Only these images.")] = None,
    tag: Annotated[str | None, Option(metavar="TEMPLATE", help="A further tag, such as '${{ cell }}-stable'.")] = None,
    to: Annotated[str | None, Option(metavar="HOST/PATH", help="Copy the images, with their tags, here.")] = None,
    as_json: o.Json = False,
) -> None:
    """Tag or copy the last good images, or a night's."""
    from nightly.operate import promote as promoting

    store = space.real_store()
    choice = promoting.Choice(night, cell or (), image or ())
    promoted = promoting.promote(space.project, store, choice, template=tag, to=to)
    if as_json:
        newest = max(one.night for one in promoted)
        console.out_json({"format": 1, "night": newest, "images": [one._asdict() for one in promoted]})
    else:
        console.table(("CELL", "IMAGE", "TAGS"), ((one.cell, one.image, ", ".join(one.tags)) for one in promoted))
