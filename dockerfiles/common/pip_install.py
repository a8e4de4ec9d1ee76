"""Usage: pip_install.py [--list] (WHEEL | pyproject.toml | FILE.txt | REQUIREMENT)...

Installs wheels with what they require, a project's build requirements, or plain requirements, and never takes
torch or its companions from an index. Left alone pip would: to it, 2.15.0a0+git... is older than 2.15.0.
With --list, it only prints the requirements.
"""

import email
import importlib.metadata
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

OURS = {"torch", "torchvision", "torchaudio", "triton", "pytorch-triton"}
PATH_OPTION = re.compile(r"(-[rcf]|--requirement|--constraint|--find-links)[ =]*(.+)")


def name_of(requirement):
    return re.match(r"[\w.-]*", requirement)[0].lower().replace("_", "-")


def lines_of(file):
    """The lines of a requirements file and of those that it includes, fit to be read from any folder."""
    for line in file.read_text("utf-8-sig").replace("\\\n", "").splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        option = PATH_OPTION.fullmatch(line)
        path = option and file.parent / option[2].strip("\"'")
        if not path or not path.exists():
            yield line
        elif option[1] in ("-r", "--requirement"):
            yield from lines_of(path)
        else:
            yield f"{option[1]} {path.resolve().as_uri()}"


def listed_in(argument):
    if argument.endswith(".whl"):
        with zipfile.ZipFile(argument) as wheel:
            metadata = next(name for name in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            return email.message_from_bytes(wheel.read(metadata)).get_all("Requires-Dist", [])
    if argument.endswith(".toml"):
        return tomllib.loads(Path(argument).read_text()).get("build-system", {}).get("requires", [])
    if argument.endswith(".txt"):
        return lines_of(Path(argument))
    return [argument]


def requirements(arguments):
    found = (requirement for argument in arguments for requirement in listed_in(argument))
    return [item for item in found if item and name_of(item) not in OURS and not re.search(r";.*\bextra\b", item)]


def pip_install(*arguments):
    if code := subprocess.call([sys.executable, "-m", "pip", "install", *arguments]):
        sys.exit(code)


def install(arguments):
    if wheels := [argument for argument in arguments if argument.endswith(".whl")]:
        pip_install("--no-deps", *wheels)
    if wanted := requirements(arguments):
        # No release is below 0, so a package that needs torch before ours is there fails instead of fetching one.
        allowed = {"torch": "<0"}
        for found in importlib.metadata.distributions():
            if name_of(found.name) in OURS:
                allowed[name_of(found.name)] = f"=={found.version}"
        with tempfile.NamedTemporaryFile("w") as constraints, tempfile.NamedTemporaryFile("w") as listing:
            print(*(name + versions for name, versions in allowed.items()), sep="\n", file=constraints, flush=True)
            print(*wanted, sep="\n", file=listing, flush=True)
            pip_install("--constraint", constraints.name, "--requirement", listing.name)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--list"]:
        print(*sorted(set(requirements(sys.argv[2:]))), sep="\n")
    else:
        install(sys.argv[1:])
