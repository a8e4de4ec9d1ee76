"""Programs that Debian 12 lacks: taken from PATH, or else fetched from conda-forge into the sandbox's cache."""

import shutil
import sys
from pathlib import Path

from filelock import FileLock

from sandbox.debian import CACHE
from sandbox.process import SandboxError, run


def program(name: str) -> Path:
    """The path of a program whose conda-forge package has the same name."""
    if found := shutil.which(name):
        return Path(found)
    prefix = CACHE / f"conda-{name}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if not (prefix / "bin" / name).exists():
            if not shutil.which("micromamba"):
                raise SandboxError(f"this needs {name}; install it, or install micromamba, which then fetches it")
            print(f"sandbox: fetching {name} from conda-forge", file=sys.stderr)
            run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge", name)
    return prefix / "bin" / name
