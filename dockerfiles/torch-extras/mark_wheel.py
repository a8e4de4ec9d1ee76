"""Copies an extension's wheel, so that it is fit for a package index.

Compiled code works only with the torch that it was built for, so the copy requires that one. Its version names that
torch and the commit, since two builds of one release would otherwise have one file name. The image installs the
original: some packages compare another's version with an upper limit, which 2.8.3+anything is past.
"""

import argparse
import importlib.metadata
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def marked(version, torch, commit):
    """Gives 1.2+torch2.16.0.cu132.git1a2b3c4d for 1.2. The commit comes last, where `export --index` looks for it."""
    public, _, own = version.partition("+")
    labels = ["torch" + torch.replace("+", ".")]
    labels += [label for label in own.split(".") if label and not (commit and commit[:7] in label)]
    labels += [f"git{commit[:8]}"] if commit else []
    return f"{public}+{'.'.join(labels)}"


def wheel_tool(*arguments):
    subprocess.run([sys.executable, "-m", "wheel", *arguments], check=True, stdout=subprocess.DEVNULL)


def mark(wheel, folder, commit, same_version):
    torch = importlib.metadata.version("torch")
    project, old = wheel.name.split("-")[:2]
    new = old if same_version else marked(old, torch, commit)
    with tempfile.TemporaryDirectory() as scratch:
        wheel_tool("unpack", "--dest", scratch, wheel)
        (tree,) = Path(scratch).iterdir()
        (metadata,) = tree.glob("*.dist-info/METADATA")
        # An older requirement, such as torch>=2.16, may refuse the very torch that the wheel was built for.
        headers, gap, description = metadata.read_bytes().partition(b"\n\n")
        headers = re.sub(rb"(?im)^Requires-Dist: *torch(?![\w.-]).*\n?", b"", headers)
        headers = re.sub(rb"(?m)^Version:.*", f"Version: {new}\nRequires-Dist: torch=={torch}".encode(), headers)
        metadata.write_bytes(headers.rstrip() + (gap or b"\n") + description)
        stem = metadata.parent.stem
        for suffix in (".dist-info", ".data"):
            if (tree / f"{stem}{suffix}").exists():
                (tree / f"{stem}{suffix}").rename(tree / f"{project}-{new}{suffix}")
        folder.mkdir(parents=True, exist_ok=True)
        wheel_tool("pack", "--dest-dir", folder, tree)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="")
    parser.add_argument("--same-version", action="store_true")
    parser.add_argument("wheel", type=Path)
    parser.add_argument("folder", type=Path)
    mark(**vars(parser.parse_args()))
