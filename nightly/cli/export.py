"""`nightly export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nightly.cli import options as o
from nightly.cli.show import Cell, Night, Platform
from nightly.report import console


def export(
    cell: Cell,
    path: Annotated[str, Option("--path", metavar="PATH", help="A folder or file in the image, such as /wheels.")],
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to copy into.")],
    config: o.Configs = None,
    state: o.StateFolder = o.DEFAULT_STATE,
    registry: o.Registry = None,
    no_push: o.NoPush = False,
    scope: o.Scope = None,
    night: Night = None,
    image: Annotated[str | None, Option(metavar="NAME", help="Default: the one that no other is built on.")] = None,
    platform: Platform = None,
    as_json: o.Json = False,
) -> None:
    """Copies a folder out of one of a cell's images."""
    from nightly.contents.choose import image_to_export, recorded_images
    from nightly.contents.export import export as copy_out
    from nightly.contents.layers import layers_of
    from nightly.support.text import counted, size

    space = o.workspace(config, state, registry, no_push, scope)
    records = space.store.records
    images = recorded_images(records, space.dates(), cell, night, image)
    date, result, digest = image_to_export(images, records, night)
    layers, read = layers_of(space.store, result.image, digest, platform)
    what = f"{result.image} of night {date}" + (f" for {read}" if read else "")
    console.err(f"reading {what}")
    files = copy_out(layers, path, output, space.state)
    if as_json:
        origin = {"cell": cell, "image": result.image, "night": date, "digest": digest, "platform": read, "path": path}
        console.out_json({"format": 1, **origin, "output": str(output), "files": [file._asdict() for file in files]})
    else:
        total = size(sum(file.size for file in files))
        console.out(f"copied {counted(len(files), 'file')} ({total}) from {path} in {what} into the folder {output}")
