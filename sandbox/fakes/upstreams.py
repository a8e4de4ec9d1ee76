"""Miniature upstreams, and the override that points the shipped configuration at them.

Their files are in upstreams.d. They have the real ones' layout, build backends and settings, and compile in seconds.
"""

import shutil
from pathlib import Path
from typing import Any

from sandbox.box import Sandbox
from sandbox.images import bases
from sandbox.services.gitserver import Repo

_FILES = Path(__file__).with_suffix(".d")
_SOURCES = ("triton", "pytorch", "torchvision", "torchaudio", "deepspeed", "apex", "xformers")


def repository(box: Sandbox, name: str) -> Repo:
    return box.repo(f"upstreams/{name}")


def create(box: Sandbox) -> None:
    """Give each repository its first commit, unless it has one."""
    for name in ("gemm", *_SOURCES):
        repo = repository(box, name)
        if repo.git("branch", "--list"):
            continue
        shutil.copytree(_FILES / name, repo.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        files = {}
        if (repo.path / "setup.py").exists():
            files["extension.cpp"] = (_FILES / "extension.cpp").read_text()
        if name == "pytorch":
            repo.git("submodule", "add", repository(box, "gemm").url, "third_party/gemm")
            files[".ci/docker/ci_commit_pins/triton.txt"] = repository(box, "triton").git("rev-parse", "HEAD") + "\n"
        repo.commit(files, "Start")
        if name == "pytorch":
            repository(box, "triton").commit({"README.md": "Newer than pytorch's pin.\n"}, "Move on")


def break_matmul(box: Sandbox) -> str:
    """Commit a fault to pytorch that compiles and imports, and return the commit."""
    repo = repository(box, "pytorch")
    swapped = (repo.path / "csrc/matmul.cpp").read_text().replace("gemm(size, a, b,", "gemm(size, b, a,")
    return repo.commit({"csrc/matmul.cpp": swapped}, "Pass gemm its operands in column-major order")


def override(box: Sandbox) -> dict[str, Any]:
    """Settings that turn nightly.yml to the miniatures and the sandbox's bases, with one cell of each variant."""
    sources: dict[str, dict[str, str | None]] = {name: {"git": repository(box, name).url} for name in _SOURCES}
    sources["deepspeed"]["pypi"] = sources["xformers"]["pypi"] = sources["xformers"]["version"] = None
    cpu, cuda = bases.cpu(box), bases.cuda(box)
    # The miniatures cannot decode an image or take an optimizer step. `make example` runs such checks.
    images: dict[str, Any] = {
        "nightly-torch": {"checks": {"compute": None, "media": None}},
        "nightly-torch-extras": {"checks": {"cpu": None}},
    }
    if shutil.which("nvidia-smi"):
        # Here these would not be skipped, and the miniature torch cannot pass them.
        images["nightly-torch"]["benchmarks"] = None
        for image in images.values():
            image["checks"]["gpu"] = None
    return {
        "registry": f"{box.registry}/ml",
        "sources": sources,
        "vars": {
            "features": "cuda lapack",  # the bases have no cuDNN or NCCL
            "cuda-archs": "7.0 9.0 12.0",  # CUDA 13 cannot compile for 7.0, which the recipes must notice
            "accept-nvcc-bug": True,
            "nccl-version": "2.30.4-1",  # as in the nccl cell, so that both share their wheels
            "deepspeed-ops": "cpu_adam",
            "apex-extensions": "xentropy",
            "system-tools": "git",
            "python-tools": "",
            "triton-base": cpu,
        },
        "variants": {
            "base": {"matrix": {"cuda": ["13.0"], "os": ["debian12"]}, "vars": {"devel": cuda, "runtime": cpu}},
            "nccl": {
                "matrix": {"cuda": ["13.0"], "os": ["debian12"], "nccl": ["2.30.4-1"]},
                "vars": {"devel": cuda, "wheel-devel": cuda},
            },
        },
        "images": images,
        "build": {"network": "none"},
    }
