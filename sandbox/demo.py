"""Three nights of the shipped configuration on miniature upstreams: a good one, a broken one, and a mended one.

With arguments, it starts the demo's sandbox again and runs them as a command in it.
"""

import os
import subprocess
import sys
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Any

from sandbox.fakes import upstreams
from sandbox.host.process import SandboxError
from sandbox.shipped import ROOT, Shipped, workplace

CELL = "base-cuda13.0-debian12"
_PRINT_VERSIONS = """
import torch, torchaudio, torchvision, triton
for package in torch, torchvision, torchaudio, triton:
    print(f"  {package.__name__:12} {package._C.version}")
"""


def say(text: str) -> None:
    """Prints the line of a step."""
    print(f"* {text}", flush=True)


def hours_ago(hours: int) -> str:
    """A time for --date."""
    return (datetime.now(UTC) - timedelta(hours=hours)).isoformat(timespec="minutes")


def require_commits(nightly: Shipped, commits: dict[str, str]) -> None:
    """Runs the image that the cell's moving tag names, and stops unless it was compiled from these commits."""
    reference = f"{nightly.box.registry}/ml/nightly-torch-extras:{CELL}"
    options = ("--rm", "--quiet", "--pull=always", "--network=none")
    printed = nightly.box.docker("run", *options, reference, "python", "-c", _PRINT_VERSIONS)
    for name, commit in commits.items():
        if commit[:8] not in printed:
            raise SandboxError(f"{reference} does not have the commit {commit[:8]} of {name}")


def night(nightly: Shipped, hours: int) -> list[Any]:
    """Runs the night of so many hours ago, and gives its results for nightly-torch."""
    record = nightly.json("build", "--date", hours_ago(hours))
    print(f"\n  night {record['lock']['date']:25}{'BUILT':7}{'REUSED':8}HELD")
    for cell in dict.fromkeys(image["cell"] for image in record["images"]):
        images = [image for image in record["images"] if image["cell"] == cell]
        counts = Counter(image["status"] for image in images)
        held = ", ".join(sorted({name for image in images for name in image["held"]}))
        print(f"  {cell:31}{counts['built']:<7}{counts['reused']:<8}{held}".rstrip())
    print(flush=True)
    return [image for image in record["images"] if image["image"] == "nightly-torch"]


def night_in_full(nightly: Shipped, hours: int) -> list[Any]:
    """The same, with all that `nightly build` has to say at its end, of which the README shows a part."""
    print()
    nightly.run("build", "--date", hours_ago(hours))
    print()
    images = [image | {"cell": cell["cell"]} for cell in nightly.json("status")["cells"] for image in cell["images"]]
    return [image for image in images if image["image"] == "nightly-torch"]


def tour(nightly: Shipped) -> None:
    """Plays the three nights, and stops if one of them does not do what it says."""
    box = nightly.box
    say("Making miniature upstreams for the shipped recipes, and base images (a minute or two, the first time).")
    upstreams.create(box)
    nightly.override(upstreams.override(box) | {"recover": {"hold": "7d", "bisect": True}})
    pytorch, vision = (upstreams.repository(box, name) for name in ("pytorch", "torchvision"))

    say("The first night builds triton, torch and the extras for two cells, checks them and tags them.")
    night(nightly, 49)

    say("The tagged image is run, and has the upstreams' newest commits compiled in.")
    first = {"pytorch": pytorch.git("rev-parse", "HEAD"), "torchvision": vision.git("rev-parse", "HEAD")}
    require_commits(nightly, first)

    say("Three commits land in pytorch, and one of them breaks matmul. A harmless one lands in vision.")
    pytorch.commit({"README.md": "A miniature.\n"}, "Add a README")
    planted = upstreams.break_matmul(box)
    pytorch.commit({"CONTRIBUTING.md": "Be kind.\n"}, "Welcome contributors")
    fresh = vision.commit({"README.md": "A miniature.\n"}, "Add a README")

    say("The second night finds that the head fails, publishes on the last good pytorch, and names the commit.")
    for image in night_in_full(nightly, 25):
        if list(image["held"]) != ["pytorch"] or (image["culprit"] or {}).get("commit") != planted:
            raise SandboxError(f"{image['cell']} should hold pytorch and blame {planted}, but has {image['held']}")
    say(f"That is the planted commit: {pytorch.git('log', '-1', '--format=%h %s', planted)}")

    say("The moving tag has the new vision on the first night's pytorch.")
    require_commits(nightly, first | {"torchvision": fresh})

    say("Upstream reverts the commit. The third night tries the head first, as always, and lets go.")
    pytorch.git("revert", "--no-edit", planted)
    if any(image["held"] for image in night(nightly, 1)):
        raise SandboxError("the third night still holds something")
    require_commits(nightly, {"pytorch": pytorch.git("rev-parse", "HEAD"), "torchvision": fresh})

    nightly.json("report", "-o", str(nightly.folder / "report.html"))


def main(command: list[str]) -> int:
    """Gives the tour, or runs a command in the sandbox that the tour has left."""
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
        say(f"nightly's progress goes to {os.path.relpath(box.folder / 'demo.log')}.")
        tour(Shipped(box, box.folder, log=box.folder / "demo.log"))
    say(f"Done in {time.monotonic() - start:.0f} s. Open {(box.folder / 'report.html').as_uri()}")
    print(f"""
To try more, start the sandbox again with a shell in it:

    {os.path.relpath(sys.executable)} -m sandbox.demo bash

    nightly status
    nightly diff
    nightly logs {CELL}
    git -C {os.path.relpath(box.folder / "git/upstreams/pytorch")} commit --allow-empty -m 'Move on'
    nightly plan
    nightly build

`make example` compiles the real DeepSpeed against the real PyTorch, and `nightly init` starts your own project.""")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
