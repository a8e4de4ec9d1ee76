"""What `show` says of an image, as JSON and as text."""

from typing import Any

from nightly.config.lock import LockedSource
from nightly.contents.layers import layers_of
from nightly.contents.packages import Scanner, packages_in
from nightly.contents.recorded import Recorded
from nightly.night.workspace import Workspace
from nightly.records import kinds
from nightly.records.history import History
from nightly.report import console
from nightly.support.reference import tag_of
from nightly.support.text import size

_FROM_THE_RESULT = {"image", "status", "digest", "reference", "size", "pull", "held", "checks", "benchmarks"}
_LARGE_DOWNLOAD = 100 * 10**6


def describe(space: Workspace, history: History, image: Recorded, platform: str | None) -> dict[str, Any]:
    """Reads an image's packages, and gives its entry of `images` in the JSON of `show`."""
    layers, platform = layers_of(space.store, image.result.image, image.digest, platform)
    unread = Scanner(space.state).unread_bytes(layers)
    if unread > _LARGE_DOWNLOAD:
        console.err(f"reading {size(unread)} of {image.result.image}; each layer is read only once")
    packages: dict[str, list[dict[str, str]]] = {"python": [], "debian": []}
    for package in packages_in(layers, space.state):
        place = "architecture" if package.kind == "debian" else "location"
        packages[package.kind].append({"name": package.name, "version": package.version, place: package.location})
    facts = image.result.model_dump(mode="json", include=_FROM_THE_RESULT)
    inputs = image.result.inputs.model_dump(mode="json", include={"sources", "bases"})
    standing = {"withdrawn": history.is_withdrawn(image.result), "failing": history.failing(image.result)}
    lock = space.store.records.read(kinds.LOCK, image.night)
    origin = {"night": image.night, "project": lock.project if lock else None}
    facts["tags"] = _present_tags(space, image)
    return {**origin, **facts, **standing, "platform": platform, **inputs, "packages": packages}


def _present_tags(space: Workspace, image: Recorded) -> list[str]:
    """Its dated tags, and those of its moving tags that name it now."""
    result, images = image.result, space.store.images
    moving = [*result.moving_tags, *result.withheld_tags]
    return result.dated_tags + [tag for tag in moving if images.digest(result.image, tag_of(tag)) == image.digest]


def print_image(image: dict[str, Any]) -> None:
    """Prints what `describe` gave, but for the packages."""
    status = "withdrawn" if image["withdrawn"] else image["status"]
    if image["failing"]:
        status += f", but has failed {', '.join(image['failing'])} since"
    console.out(f"{image['image']}, night {image['night']}: {status}")
    facts = {
        "image": image["reference"],
        "platform": image["platform"] and f"{image['platform']} (--platform chooses another)",
        "project": image["project"],
        "tags": ", ".join(image["tags"]),
        "size": image["size"] and size(image["size"]),
        "pull": image["pull"] is not None and f"{size(image['pull'])} for a machine with the good image before",
    }
    for name, value in facts.items():
        if value:
            console.out(f"  {name:<8}  {value}")
    sources = []
    for name, fields in image["sources"].items():
        source = LockedSource.model_validate(fields)
        sources.append((name, source.commit, source.version or "", source.patch_label))
    holds = [(name, hold["since"], hold["head"]) for name, hold in image.get("held", {}).items()]
    checks = [(check["name"], check["status"], check["reason"]) for check in image["checks"] + image["benchmarks"]]
    console.tables(
        {
            ("SOURCE", "COMMIT", "VERSION", "PATCHES"): sources,
            ("BASE", "DIGEST"): list(image["bases"].items()),
            ("HELD", "SINCE", "IN PLACE OF"): holds,
            ("CHECK", "STATUS", "REASON"): checks,
        }
    )


def print_packages(image: dict[str, Any]) -> None:
    """Prints the packages that `describe` gave."""
    console.out(f"packages in {image['image']}")
    console.tables(
        {
            ("PYTHON PACKAGE", "VERSION", "LOCATION"): [tuple(row.values()) for row in image["packages"]["python"]],
            ("DEBIAN PACKAGE", "VERSION", "ARCHITECTURE"): [tuple(row.values()) for row in image["packages"]["debian"]],
        }
    )
    if not any(image["packages"].values()):
        console.out("\nno Python or Debian package is installed")
