"""Gives the lab's image a cache mount, to see whether that travels through a registry."""

from pathlib import Path

from tests.helpers.lab import DOCKERFILE

STEP = (
    'RUN --mount=type=cache,id=objects,target=/cache echo "found=$(ls /cache)." && touch /cache/$(cat /version.txt)\n'
)


def add_cache(lab):
    lab.write("app/Dockerfile", DOCKERFILE + STEP)
    lab.app["caches"] = ["objects"]


def night_without_the_mount(lab, engine):
    """Builds upstream's version 2.0 after the builder has lost the mount, and asserts that the cache came back."""
    engine.docker("buildx", "prune", "--force", "--filter=type=exec.cachemount")
    lab.up.commit({"version.txt": "2.0\n"})
    record = lab.night()
    assert "found=1.0." in Path(record["images"][0]["log"]).read_text(), record["warnings"]
    return record
