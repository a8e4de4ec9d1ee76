"""Lets a build that waits for its turn with a shared cache pull its base and run its early steps meanwhile."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from nightly.engine import buildx


def mount_pattern(cache_id: str) -> str:
    """Returns a regular expression for the flag by which a RUN mounts this cache."""
    return rf"--mount=\S*\bid=[\"']?{re.escape(cache_id)}[\"']?[,\s]"


def early_steps(request: buildx.Request, cache_ids: Collection[str], folder: Path) -> buildx.Request | None:
    """Returns the request cut off before the first step that mounts one of the caches, if that step can be found."""
    text = request.dockerfile.read_text(errors="surrogateescape")
    mount = re.search(rf"^(?![ \t]*#).*({'|'.join(map(mount_pattern, cache_ids))})", text, re.MULTILINE)
    runs = list(re.finditer(r"^[ \t]*RUN\s", text[: mount.end()], re.MULTILINE | re.IGNORECASE)) if mount else []
    if not runs:
        return None
    (folder / "Dockerfile").write_text(text[: runs[-1].start()], errors="surrogateescape")
    flags = [
        flag for flag in request.flags if not flag.startswith(("--target", "--cache-to", "--provenance", "--sbom"))
    ]
    return replace(request, dockerfile=folder / "Dockerfile", output="type=cacheonly", flags=flags)
