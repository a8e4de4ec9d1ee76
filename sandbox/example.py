"""Compiles DeepSpeed's newest release against the real PyTorch, and takes an optimizer step in the image."""

import time
from pathlib import Path

from sandbox import prebuilt
from sandbox.shipped import Shipped, result, workplace


def main() -> None:
    start = time.monotonic()
    with workplace("example") as box, prebuilt.override(box) as settings:
        nightly = Shipped(box, box.folder, prebuilt.CONFIGURATION)
        nightly.override(settings)
        image = result(nightly.json("build"), "nightly-torch-extras")
    print(f"\nThe check in {image['tags'][0]} says:\n")
    print(Path(image["checks"][0]["log"]).read_text())
    print(f"Done in {time.monotonic() - start:.0f} s. The configuration is configurations/{prebuilt.CONFIGURATION}.")


if __name__ == "__main__":
    main()
