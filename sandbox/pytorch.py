"""Takes Debian's source of the real pytorch through the shipped recipe. Run it again to go on after an interruption."""

import subprocess
import time
from pathlib import Path

import yaml

from sandbox import bases, prebuilt
from sandbox.box import Sandbox
from sandbox.gitserver import Repo
from sandbox.process import SandboxError
from sandbox.shipped import Shipped, result, workplace

_FILES = Path(__file__).with_suffix(".d")
# The second night rewords a message in each of these files.
_EDITS = {
    "aten/src/ATen/native/Pool.h": "pad must be non-negative",
    "aten/src/ATen/native/Linear.cpp": "must provide at least one operand",
    "torch/csrc/autograd/engine.cpp": "could not compute gradients",
    "torch/csrc/Module.cpp": "set_num_threads expects a positive integer",
}
_MARK = "Night two"
_REPORT = """
import torch
print(torch.__version__, torch.version.git_version)
for mistake in (lambda: torch.max_pool2d(torch.ones(1, 4, 4), 2, padding=-1), lambda: torch.set_num_threads(0)):
    try:
        mistake()
    except RuntimeError as error:
        print(error)
"""


def _upstream(box: Sandbox, base: str) -> Repo:
    repo = box.repo("pytorch")
    if not repo.git("branch", "--list"):
        # As one archive: the export of a folder can hang for ever on this many files.
        archive = box.folder / "pytorch.tar"
        options = [f"--build-context=debian=docker-image://{base}", f"--output=type=tar,dest={archive}"]
        box.docker("buildx", "build", "--network=host", *options, str(_FILES))
        subprocess.run(["tar", "--extract", "--file", archive], cwd=repo.path, check=True)
        repo.git("add", "--all", "--force")  # pytorch tracks files that it also ignores
        repo.commit({}, "Take pytorch from Debian")
    return repo


def _edit(repo: Repo) -> None:
    files = {}
    for name, message in _EDITS.items():
        text = (repo.path / name).read_text()
        if message not in text:
            raise SandboxError(f"{name} no longer has the message {message!r}")
        files[name] = text.replace(message, f"{_MARK}: {message}")
    repo.commit(files, "Reword four messages")


def _shard(nightly: Shipped, date: str) -> None:
    """Compiles the first eighth of the objects through the shard stage, which the night then finds in the cache."""
    for shard in nightly.json("build", "--date", date, "--shard", "0/8")["shards"]:
        if shard["status"] != "built":
            raise SandboxError(f"the shard failed: {shard['reason']}")
        print(f"The shard took {shard['seconds']:.0f} s. ccache: {shard['cache']}", flush=True)


def _night(nightly: Shipped, repo: Repo, date: str) -> str:
    """Builds the head, prints the night's figures, and returns what torch says in the tagged image."""
    start = time.monotonic()
    record = nightly.json("build", "--date", date)
    wheel, image = result(record, "nightly-torch-wheel"), result(record, "nightly-torch")
    print(f"The run took {time.monotonic() - start:.0f} s, and the wheel {wheel['seconds']:.0f} s of that.")
    print(f"ccache: {wheel['cache']}")
    for check in image["checks"]:
        print(f"The check {check['name']}: {check['status']}, {check['junit']}")
    said = nightly.box.docker("run", "--rm", "--network=none", image["tags"][0], "python", "-c", _REPORT)
    print(f"{image['tags'][0]} says:\n{said}", flush=True)
    if repo.git("rev-parse", "HEAD") not in said:
        raise SandboxError("torch does not report the locked commit")
    return said


def main() -> None:
    with workplace("pytorch", fresh=False) as box:
        base, build = prebuilt.go_online(box, bases.bare(box, "trixie"))
        repo = _upstream(box, base)
        settings = yaml.safe_load((_FILES / "small.yml").read_text())
        settings |= {"registry": f"{box.registry}/ml", "sources": {"pytorch": {"git": repo.url}}, "build": build}
        settings["variants"]["base"]["vars"] |= {"devel": base, "runtime": base}
        nightly = Shipped(box, box.folder, additions=("torch-only.yml",))
        nightly.override(settings)
        if repo.git("rev-list", "--count", "HEAD") == "1":
            _shard(nightly, "2026-01-01T05:00:00Z")
            _night(nightly, repo, "2026-01-01T05:00:00Z")
            _edit(repo)
            box.engine.wipe()  # as on a throw-away runner, the cache must come from the registry
        if _night(nightly, repo, "2026-01-02T05:00:00Z").count(_MARK) != 2:
            raise SandboxError("the second night's torch lacks that night's changes")


if __name__ == "__main__":
    main()
