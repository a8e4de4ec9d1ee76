from pathlib import Path
from typing import Annotated

from typer import Option

from nightly.cli import options as o
from nightly.report import console
from nightly.support.text import counted, size


@o.command(example="wheels-cu132 --index -o /srv/www/simple")
def export(
    space: o.Space,
    *,
    cell: o.Cell = None,
    path: Annotated[str, Option("--path", metavar="PATH", help="A folder or file in the image.")] = "/wheels",
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to copy into.")],
    index: Annotated[bool, Option("--index", help="Add the wheels to a package index in that folder.")] = False,
    night: o.GoodNight = None,
    image: Annotated[str | None, Option(metavar="NAME", help="Default: the one that no other is built on.")] = None,
    platform: o.Platform = None,
    as_json: o.Json = False,
) -> None:
    """Copy a folder out of an image, or its wheels into an index."""
    from nightly.contents.export import export as copy_out
    from nightly.contents.layers import layers_of
    from nightly.contents.recorded import image_to_export, recorded_images

    cell = space.cell(cell)
    records, history = space.records(), space.history(night)
    images = recorded_images(records, history, cell, night, image)
    date, result, digest = image_to_export(images, records, history, night)
    layers, read = layers_of(space.store, result.image, digest, platform)
    what = f"{result.image} of night {date}" + (f" for {read}" if read else "")
    console.err(f"reading {what}")
    if index:
        from nightly.contents.wheel_index import add_to_index  # its libraries are slow to import

        files = add_to_index(layers, path, date, output, space.state)
    else:
        files = copy_out(layers, path, output, space.state)
    if as_json:
        origin = {"cell": cell, "image": result.image, "night": date, "digest": digest, "platform": read, "path": path}
        console.out_json({"format": 1, **origin, "output": str(output), "files": [file._asdict() for file in files]})
    else:
        total = size(sum(file.size for file in files))
        copied = counted(len(files), "new wheel" if index else "file")
        console.out(f"copied {copied} ({total}) from {path} in {what} into the folder {output}")
        if index:
            console.out(f"serve that folder, or try it: pip install --extra-index-url {output.resolve().as_uri()} NAME")
