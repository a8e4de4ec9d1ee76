"""`nightly show`."""

from typing import Annotated

from typer import Argument, Option

from nightly.cli import options as o
from nightly.report import console

Cell = Annotated[str, Argument(metavar="CELL")]
Night = Annotated[str | None, Option(metavar="DATE", help="Default: the last good one.")]
Platform = Annotated[str | None, Option(metavar="OS/ARCH", help="Of an image with several. Default: the first.")]

_WORTH_A_WORD = 100 * 10**6


def show(
    cell: Cell,
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    scope: o.Scope = None,
    night: Night = None,
    image: Annotated[str | None, Option(metavar="NAME", help="Only this image.")] = None,
    platform: Platform = None,
    as_json: o.Json = False,
) -> None:
    """Prints what is in a cell's images."""
    from nightly.contents.choose import recorded_images
    from nightly.contents.layers import layers_of
    from nightly.contents.packages import Scanner, packages_in
    from nightly.report.contents import describe, print_image
    from nightly.support.text import size

    space = o.workspace(config, state, registry, no_push, scope)
    records, described = space.store.records, []
    for found in recorded_images(records, space.dates(), cell, night, image):
        layers, read = layers_of(space.store, found.result.image, found.digest, platform)
        if (unread := Scanner(space.state).unread_bytes(layers)) > _WORTH_A_WORD:
            console.err(f"reading {size(unread)} of {found.result.image}; each layer is read only once")
        described.append(describe(found, read, packages_in(layers, space.state), records.is_withdrawn(found.digest)))
    if as_json:
        return console.out_json({"format": 1, "cell": cell, "images": described})
    for number, one in enumerate(described):
        if number:
            console.out()
        print_image(one)
    return None
