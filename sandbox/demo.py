"""Two nights of the shipped configuration on miniature upstreams, and the morning after.

With arguments, it starts the demo's sandbox again and runs them as a command in it.
"""

import os
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from typing import Any

from sandbox import upstreams
from sandbox.process import SandboxError
from sandbox.shipped import ROOT, Shipped, result, workplace

CELL = "base-cuda13.0-debian12"
_PRINT_VERSIONS = """
import torch, torchaudio, torchvision, triton
for package in torch, torchvision, torchaudio, triton:
    print(f"  {package.__name__:12} {package._C.version}")
"""


def say(text: str) -> None:
    print(f"\n=== {text}", flush=True)


def hours_ago(hours: int) -> str:
    return (datetime.now(UTC) - timedelta(hours=hours)).isoformat(timespec="seconds")


def show_commits(nightly: Shipped, reference: str, lock: Any) -> None:
    print(f"$ docker run {reference} python -c ...", flush=True)
    options = ("--rm", "--quiet", "--pull=always", "--network=none")
    printed = nightly.box.docker("run", *options, reference, "python", "-c", _PRINT_VERSIONS)
    print(printed, end="", flush=True)
    for name in ("pytorch", "torchvision", "torchaudio", "triton"):
        if lock["sources"][name]["commit"][:8] not in printed:
            raise SandboxError(f"{reference} does not have the first night's commit of {name}")


def tour(nightly: Shipped) -> None:
    box = nightly.box
    say("Making miniature upstreams for the shipped recipes, and base images (a minute or two, the first time).")
    upstreams.create(box)
    nightly.override(upstreams.override(box))

    say("The first night builds triton, torch and the extras for two cells, checks them and tags them.")
    nightly.run("build", "--date", hours_ago(25))
    first = nightly.json("plan", "--night", nightly.json("status")["nights"][0])

    say("These commits are compiled into the image.")
    show_commits(nightly, result(first, "nightly-torch-extras")["tags"][0], first["lock"])

    say("Four commits land in pytorch, and one of them breaks matmul. The second night must not publish that.")
    pytorch = upstreams.repository(box, "pytorch")
    pytorch.commit({"README.md": "A miniature.\n"}, "Add a README")
    planted = upstreams.break_matmul(box)
    pytorch.commit({"CONTRIBUTING.md": "Be kind.\n"}, "Welcome contributors")
    pytorch.commit({"README.md": "A miniature of PyTorch.\n"}, "Reword the README")
    nightly.run("build", "--date", hours_ago(1), expect=1)
    if (statuses := list(nightly.json("status")["cells"][0]["nights"].values())) != ["built", "rejected"]:
        raise SandboxError(f"the nights were {statuses}, not built and then rejected")

    say("The moving tag still gives the first night's image.")
    show_commits(nightly, f"{box.registry}/ml/nightly-torch:{CELL}", first["lock"])

    say("Which commit was it?")
    found = nightly.run("bisect", "--cell", CELL, capture=True)
    print(found)
    if f"the first bad commit is pytorch {planted}" not in found:
        raise SandboxError(f"the fault is in {planted}")
    print(f"That is the planted commit: {pytorch.git('log', '-1', '--format=%h %s', planted)}")

    say("Both nights on one page.")
    nightly.run("report", "-o", str(nightly.folder / "report.html"))


def main(command: list[str]) -> int:
    if command:
        if not (ROOT / ".sandbox/demo/override.yml").exists():
            sys.exit("error: run `make demo` first")
        with workplace("demo", fresh=False) as box:
            try:
                return subprocess.call(command, env=Shipped(box, box.folder).env)
            except OSError as error:
                raise SandboxError(f"cannot run {command[0]}: {error.strerror}") from None

    start = time.monotonic()
    with workplace("demo") as box:
        tour(Shipped(box, box.folder))
    say(f"Done in {time.monotonic() - start:.0f} s. Open {(box.folder / 'report.html').as_uri()}")
    print(f"""
To try more, start the sandbox again with a shell in it:

    {os.path.relpath(sys.executable)} -m sandbox.demo bash

    nightly status
    nightly diff
    nightly logs {CELL}
    git -C {os.path.relpath(box.folder / "git/upstreams/pytorch")} revert --no-edit HEAD~2
    nightly plan
    nightly build

`make example` compiles the real DeepSpeed against the real PyTorch, and `nightly init` starts your own project.""")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
