"""What `show` says of an image, as JSON and as text."""

from collections.abc import Sequence
from typing import Any

from nightly.config.lock import LockedSource
from nightly.contents.choose import Recorded
from nightly.contents.packages import Package
from nightly.report import console
from nightly.support import text

_FROM_THE_RESULT = {"image", "status", "digest", "reference", "tags", "size", "pull", "held", "checks", "benchmarks"}


def describe(image: Recorded, platform: str | None, packages: Sequence[Package], withdrawn: bool) -> dict[str, Any]:
    """One entry of `images` in the JSON of `show`."""
    facts = image.result.model_dump(mode="json", include=_FROM_THE_RESULT)
    inputs = image.result.inputs.model_dump(mode="json", include={"sources", "bases"})
    listed = {
        kind: [
            {"name": package.name, "version": package.version, place: package.location}
            for package in packages
            if package.kind == kind
        ]
        for kind, place in (("python", "location"), ("debian", "architecture"))
    }
    return {"night": image.night, **facts, "withdrawn": withdrawn, "platform": platform, **inputs, "packages": listed}


def print_image(image: dict[str, Any]) -> None:
    """Prints what `describe` gave."""
    status = "withdrawn" if image["withdrawn"] else image["status"]
    console.out(f"{image['image']}, night {image['night']}: {status}")
    facts = {
        "image": image["reference"],
        "platform": image["platform"] and f"{image['platform']} (--platform chooses another)",
        "tags": ", ".join(image["tags"]),
        "size": image["size"] and text.size(image["size"]),
        "pull": image["pull"] is not None and f"{text.size(image['pull'])} for a machine with the good image before",
    }
    for name, value in facts.items():
        if value:
            console.out(f"  {name:<8}  {value}")
    sources = {name: LockedSource.model_validate(source) for name, source in image["sources"].items()}
    tables: dict[tuple[str, ...], list[tuple[str, ...]]] = {
        ("SOURCE", "COMMIT", "VERSION", "PATCHES"): [
            (name, source.commit, source.version or "", source.patch_label) for name, source in sources.items()
        ],
        ("BASE", "DIGEST"): list(image["bases"].items()),
        ("HELD", "SINCE", "IN PLACE OF"): [
            (name, hold["since"], hold["head"]) for name, hold in image.get("held", {}).items()
        ],
        ("CHECK", "STATUS", "REASON"): [
            (check["name"], check["status"], check["reason"]) for check in (*image["checks"], *image["benchmarks"])
        ],
        ("PYTHON PACKAGE", "VERSION", "LOCATION"): [tuple(row.values()) for row in image["packages"]["python"]],
        ("DEBIAN PACKAGE", "VERSION", "ARCHITECTURE"): [tuple(row.values()) for row in image["packages"]["debian"]],
    }
    for header, rows in tables.items():
        if rows:
            console.out()
            console.table(header, rows)
    if not any(image["packages"].values()):
        console.out("\nno Python or Debian package is installed")
