"""Lends this machine's shell and file tools to a builder, for a base image that has none."""

import re
import shutil
from pathlib import Path

from nightly.support import process
from nightly.support.errors import NightlyError

_TOOLS = ("sh", "cat", "cp", "date", "find", "grep", "md5sum", "mkdir", "rm", "stat", "tar", "xargs", "gzip", "ldd")


def make(folder: Path) -> Path:
    """Fills the folder with the tools and their libraries, as the root file system of an image."""
    programs = {name: shutil.which(name) for name in _TOOLS}
    if lacking := [name for name, path in programs.items() if not path]:
        raise NightlyError(f"neither its base image nor this machine has the tools to copy it ({', '.join(lacking)})")
    found = {f"/bin/{name}": path for name, path in programs.items() if path}
    _, needed = process.capture(["ldd", *found.values()])
    found |= {library: library for library in re.findall(r"(/\S+) \(0x", needed)}
    for inside, path in found.items():
        copy = folder / inside.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    return folder
