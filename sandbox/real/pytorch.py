"""Takes Debian's source of the real pytorch through the shipped recipe. Run it again to go on after an interruption."""

import argparse
import shutil
import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path

from sandbox.box import Sandbox
from sandbox.host.process import SandboxError
from sandbox.images import bases
from sandbox.real import prebuilt
from sandbox.services.gitserver import Repo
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
_CUDA_CELL = "cuda13.0-debian13"
_NMS = "torchvision/csrc/ops/cuda/nms_kernel.cu"
_REPORT = """
import torch
print(torch.__version__, torch.version.git_version)
for mistake in (lambda: torch.max_pool2d(torch.ones(1, 4, 4), 2, padding=-1), lambda: torch.set_num_threads(0)):
    try:
        mistake()
    except RuntimeError as error:
        print(error)
"""


def _upstream(box: Sandbox, base: str, package: str, *edits: str) -> Repo:
    """A repository with Debian's source package, after those of source.sh's edits."""
    repo = box.repo(package)
    if not repo.git("branch", "--list"):
        # As one archive: the export of a folder can hang for ever on this many files.
        archive = box.folder / "source.tar"
        options = [f"--build-context=debian=docker-image://{base}", f"--output=type=tar,dest={archive}"]
        options += [f"--build-arg=PACKAGE={package}", f"--build-arg=EDITS={' '.join(edits)}"]
        box.docker("buildx", "build", "--network=host", *options, str(_FILES))
        subprocess.run(["tar", "--extract", "--file", archive], cwd=repo.path, check=True)
        archive.unlink()
        repo.git("add", "--all", "--force")  # pytorch tracks files that it also ignores
        repo.commit({}, f"Take {package} from Debian")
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


def _for_the_cpu(box: Sandbox) -> None:
    base, build = prebuilt.go_online(box, bases.bare(box, "trixie"))
    repo = _upstream(box, base, "pytorch", "as_a_wheel")
    nightly = Shipped(box, box.folder, additions=("torch-only.yml", _FILES / "small.yml"))
    nightly.override(
        {
            "registry": f"{box.registry}/ml",
            "sources": {"pytorch": {"git": repo.url}},
            "variants": {"base": {"vars": {"devel": base, "runtime": base}}},
            "build": build,
        }
    )
    if repo.git("rev-list", "--count", "HEAD") == "1":
        _shard(nightly, "2026-01-01T05:00:00Z")
        _night(nightly, repo, "2026-01-01T05:00:00Z")
        _edit(repo)
        box.engine.wipe()  # as on a throw-away runner, the cache must come from the registry
    if _night(nightly, repo, "2026-01-02T05:00:00Z").count(_MARK) != 2:
        raise SandboxError("the second night's torch lacks that night's changes")


def _export_for_the_gpu(nightly: Shipped, vision: Repo) -> None:
    """Leaves two indexes for pytorch_gpu.py: the night's wheels, and a torchvision with a wrong CUDA kernel."""
    wheels = nightly.folder / "wheels"
    shutil.rmtree(wheels, ignore_errors=True)
    for image in ("nightly-triton", "nightly-torch-wheel", "nightly-domain-wheels"):
        nightly.run("export", _CUDA_CELL, "--image", image, "--index", "--output", str(wheels / "right"))
    if not vision.git("branch", "--list", "wrong"):
        vision.git("switch", "--create", "wrong")
        vision.commit({_NMS: (vision.path / _NMS).read_text().replace(") > threshold;", ") < threshold;")}, "Break nms")
        vision.git("switch", "main")
    domains = ("--image", "nightly-domain-wheels", "--scope", "wrong")
    nightly.run("build", *domains, "--ref", "torchvision=wrong")
    nightly.run("export", _CUDA_CELL, *domains, "--index", "--output", str(wheels / "wrong"))


def _for_cuda(box: Sandbox) -> None:
    debian, build = prebuilt.go_online(box, bases.bare(box, "trixie"))
    cuda = bases.whole_cuda(box, debian)
    edits = ("as_a_wheel", "for_cuda_13", "without_cutlass_kernels", "without_optimisation", "without_rpc")
    repos = {
        "pytorch": _upstream(box, debian, "pytorch", *edits),
        "torchvision": _upstream(box, debian, "pytorch-vision"),
        "torchaudio": _upstream(box, debian, "pytorch-audio"),
    }
    nightly = Shipped(box, box.folder, additions=("triton-wheel.yml", _FILES / "small.yml", _FILES / "cuda.yml"))
    nightly.override(
        {
            "registry": f"{box.registry}/ml",
            "sources": {name: {"git": repo.url} for name, repo in repos.items()},
            "vars": {"triton-base": debian},
            "variants": {"base": {"vars": {"devel": cuda, "runtime": cuda}}},
            "build": build,
        }
    )
    _night(nightly, repos["pytorch"], datetime.now(UTC).isoformat(timespec="seconds"))
    _export_for_the_gpu(nightly, repos["torchvision"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="with CUDA, cuDNN, NCCL, torchvision and torchaudio")
    cuda = parser.parse_args().cuda
    with workplace("pytorch-cuda" if cuda else "pytorch", fresh=False) as box:
        (_for_cuda if cuda else _for_the_cpu)(box)


if __name__ == "__main__":
    main()
