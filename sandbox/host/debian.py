"""Debian packages, unpacked into a cache folder instead of being installed."""

import hashlib
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from sandbox.host.process import SandboxError, run

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nightly-sandbox"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def release() -> str | None:
    """This machine's Debian code name, or None on another system."""
    try:
        facts = platform.freedesktop_os_release()
    except OSError:
        return None
    return facts.get("VERSION_CODENAME") if facts["ID"] == "debian" else None


def mirror() -> str:
    """The Debian archive that this machine's apt uses."""
    targets = run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(COMPONENT) $(REPO_URI)")
    found = [
        words[2]
        for words in map(str.split, targets.splitlines())
        if len(words) == 3 and words[0] in (release(), "stable") and words[1] == "main"
    ]
    if not found:
        raise SandboxError(f"apt's sources name no archive for Debian {release()}")
    # Vendors' repositories use the same release names.
    return next((uri for uri in found if uri.rstrip("/").endswith("/debian")), found[0])


def unpacked(*packages: str, suite: str | None = None) -> Path:
    """A folder with the files of these packages, without their dependencies. The default suite is this machine's."""
    suite = suite or release()
    if suite is None:
        raise SandboxError(f"cannot fetch {', '.join(packages)}: this machine does not run Debian")
    root = CACHE / f"{suite}-{hashlib.sha256(' '.join(packages).encode()).hexdigest()[:8]}"
    if root.exists():
        return root
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{root}.lock"):
        if not root.exists():
            print(f"sandbox: fetching {', '.join(packages)} from Debian {suite}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=CACHE) as name:
                work = Path(name)
                _download(packages, suite, work)
                for package in work.glob("*.deb"):
                    run("dpkg", "-x", package, work / "root")
                shutil.move(work / "root", root)
    return root


def _download(packages: tuple[str, ...], suite: str, work: Path) -> None:
    """Use an apt state of our own, so that the machine's sources and lists stay as they are."""
    for folder in ("lists/partial", "cache", "parts"):
        (work / folder).mkdir(parents=True)
    (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror()} {suite} main\n")
    (work / "status").touch()
    options = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": work / "parts",
        "Dir::State::Lists": work / "lists",
        "Dir::State::Status": work / "status",
        "Dir::Cache": work / "cache",
        "Acquire::Languages": "none",
        "Acquire::Retries": 3,
    }
    apt = ["apt-get", "-q", *(f"-o{name}={value}" for name, value in options.items())]
    run(*apt, "update", "--error-on=any")
    run(*apt, "download", *packages, cwd=work)
