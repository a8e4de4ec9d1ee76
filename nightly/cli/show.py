from nightly.cli import options as o
from nightly.report import console


@o.command(example="base-cuda13.2.1-ubuntu24.04")
def show(
    space: o.Space,
    *,
    cell: o.Cell,
    night: o.GoodNight = None,
    image: o.Image = None,
    platform: o.Platform = None,
    as_json: o.Json = False,
) -> None:
    """List what is in a cell's images: commits, packages, checks."""
    from nightly.contents.layers import recorded_images
    from nightly.report.contents import describe, print_image

    records, history = space.records(), space.history(night)
    images = recorded_images(records, history, cell, night, image)
    described = [describe(space, history, found, platform) for found in images]
    if as_json:
        console.out_json({"format": 1, "cell": cell, "images": described})
    else:
        for number, one in enumerate(described):
            if number:
                console.out()
            print_image(one)
