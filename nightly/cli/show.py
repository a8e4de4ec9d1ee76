from typing import Annotated

from typer import Argument

from nightly.cli import options as o
from nightly.report import console


@o.command(example="base-cuda13.2.1-ubuntu24.04")
def show(
    space: o.Space,
    *,
    reference: Annotated[str | None, Argument(metavar="REFERENCE", help="A cell, tag or digest.")] = None,
    night: o.GoodNight = None,
    image: o.Image = None,
    platform: o.Platform = None,
    as_json: o.Json = False,
) -> None:
    """List what is in an image, or a cell's: commits, checks, packages."""
    from nightly.contents.recorded import recorded_image, recorded_images
    from nightly.report.contents import describe, print_image, print_packages

    records, history, name = space.records(), space.history(night), space.cell(reference)
    jobs = {*history.notes, *(result.job_id for newest in history.nights for result in newest.images)}
    names = [image] if image else sorted({job.image for job in jobs})
    is_cell = night or name in {job.cell for job in jobs}
    found = None if is_cell else recorded_image(space.store, names, name)
    images = [found] if found else recorded_images(records, history, name, night, image)
    described = [describe(space, history, one, platform) for one in images]
    if as_json:
        console.out_json({"format": 1, "cell": images[0].result.cell, "images": described})
        return
    for one in described:
        print_image(one)
        console.out()
    for one in described:
        print_packages(one)
