"""Base images for the shipped recipes, made without a hub: Debian, and Debian with the real nvcc."""

import hashlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import requests
from filelock import FileLock

from sandbox.box import Sandbox
from sandbox.host import containers, debian
from sandbox.host.process import run
from sandbox.images import toolkit as nvidia
from sandbox.services import registry

_SUITE, _PYTHON = "bookworm", "3.11"
# All that the recipes ask apt and pip for, so that building the miniatures needs no network.
_PACKAGES = (
    *("ca-certificates", "ccache", "g++", "git", "python3-dev", "python3-venv"),
    *("libaio-dev", "libjpeg-dev", "libopenblas-openmp-dev", "libpng-dev", "libwebp-dev"),
    *("libxml2-dev", "zlib1g-dev"),
)
_TOOLS = (
    *("build", "cmake>=3.31,<4", "ninja", "psutil", "scikit-build-core>=1,<2", "setuptools>=77"),
    *("typing-extensions", "wheel"),
)
_ADD_TOOLKIT = "COPY . /usr/local/cuda\nENV PATH=/usr/local/cuda/bin:$PATH"
# A third of the bytes, and nothing here uses them.
_UNUSED = (
    *(f"/usr/share/{folder}/*" for folder in ("doc", "info", "locale", "man")),
    *(f"/usr/lib/*/lib{name}*" for name in ("asan", "tsan", "lsan", "ubsan", "hwasan", "icu")),
    *(f"/usr/lib/*/lib{name}*.a" for name in ("openblas", "blas", "lapack", "python", "xml2")),
    *("/usr/lib/git-core/*", "/usr/bin/*lto-dump*"),
)


def cpu(box: Sandbox) -> str:
    """Push Debian with a compiler, Python and an offline folder of build tools, and return its reference."""
    steps = "COPY . /usr/share/wheels\nENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/usr/share/wheels"
    return extend(box, "base/cpu:1", plain(box), steps, wheels(*_TOOLS))


def cuda(box: Sandbox) -> str:
    """The same with nvcc and the CUDA runtime, but no cuDNN or NCCL."""
    return extend(box, "base/cuda:1", cpu(box), _ADD_TOOLKIT, toolkit())


def toolkit() -> Path:
    """A folder like /usr/local/cuda, unpacked from NVIDIA's wheels of nvcc and the CUDA runtime."""
    return cached("nvcc", nvidia.COMPILER, lambda empty: nvidia.unpack(wheels(*nvidia.COMPILER), empty))


def whole_cuda(box: Sandbox, parent: str) -> str:
    """`parent` with all of CUDA that pytorch needs, and with cuDNN and NCCL."""

    def fill(empty: Path) -> None:
        nvidia.unpack(wheels(*nvidia.FOR_PYTORCH), empty)
        nvidia.add_driver_stub(empty)

    steps = f"""{_ADD_TOOLKIT}
        ENV NCCL_INCLUDE_DIR=/usr/local/cuda/include NCCL_LIB_DIR=/usr/local/cuda/lib
        RUN echo /usr/local/cuda/lib >/etc/ld.so.conf.d/cuda.conf && ldconfig
        # Debian keeps cutlass there.
        RUN find /etc/apt -name 'sources.list' -o -name '*.sources' | xargs sed -i 's/ main$/ main contrib/'"""
    return extend(box, _named_after(parent, "whole-cuda"), parent, steps, cached("cuda", nvidia.FOR_PYTORCH, fill))


def online_cuda(box: Sandbox, parent: str) -> str:
    """An online base with nvcc. The headers of cuBLAS and the like are those that come with torch's wheel."""
    steps = f"{_ADD_TOOLKIT}\nENV CPATH=/opt/venv/lib/python{_PYTHON}/site-packages/nvidia/cu13/include"
    return extend(box, _named_after(parent, "cuda"), parent, steps, toolkit())


def without_blas(box: Sandbox) -> str:
    """A runtime base that lacks a library which torch links."""
    with tempfile.TemporaryDirectory() as empty:
        return extend(box, "base/no-blas:1", cpu(box), "RUN apt-get purge -y 'libopenblas*'", Path(empty))


def online(box: Sandbox, parent: str, certificates: Path | None) -> str:
    """A base whose pip trusts the same certificates as this machine's, as a company's base image would."""
    if certificates is None:
        return parent
    with tempfile.TemporaryDirectory() as context:
        shutil.copy(certificates, Path(context, "pip.pem"))
        steps = "COPY pip.pem /etc/ssl/\nENV PIP_CERT=/etc/ssl/pip.pem"
        return extend(box, _named_after(parent, "online"), parent, steps, Path(context))


def _named_after(parent: str, addition: str) -> str:
    """A name is pushed only once, so each parent needs one of its own."""
    return f"{parent.partition('/')[2]}-{addition}"


def plain(box: Sandbox) -> str:
    """Debian with the recipes' system packages."""
    name = "base/debian:1"
    if not _pushed(box, name):
        folder = cached("debian", _PACKAGES + _UNUSED, lambda empty: _bootstrap(empty, _SUITE, _PACKAGES, _UNUSED))
        registry.push(box.registry, name, (folder / "root.tar").read_bytes())
    return f"{box.registry}/{name}"


def bare(box: Sandbox, suite: str) -> str:
    """Debian with little more than apt, so that the recipes must install all that they need."""
    name = f"base/{suite}:1"
    if not _pushed(box, name):
        folder = cached("debian", (suite,), lambda empty: _bootstrap(empty, suite, ("ca-certificates",)))
        registry.push(box.registry, name, (folder / "root.tar").read_bytes())
    return f"{box.registry}/{name}"


def wheels(*arguments: str) -> Path:
    """A folder of wheels for the images' Python, fetched with this machine's pip."""

    def download(folder: Path) -> None:
        target = ["--only-binary=:all:", f"--python-version={_PYTHON}"]
        if sys.platform != "linux":
            machine = platform.machine().replace("arm64", "aarch64")
            target += [f"--platform={tag}_{machine}" for tag in ("manylinux_2_28", "manylinux2014")]
        run(sys.executable, "-m", "pip", "download", *target, "--dest", folder, *arguments)

    return cached("wheels", arguments, download)


def cached(kind: str, inputs: tuple[str, ...], fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` makes once for these inputs, and that is kept between runs."""
    folder = debian.CACHE / f"{kind}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]}"
    debian.CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            print(f"sandbox: preparing {folder}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=debian.CACHE) as name:
                work = Path(name, "content")
                work.mkdir()
                fill(work)
                work.rename(folder)
    return folder


def _bootstrap(folder: Path, suite: str, packages: tuple[str, ...], unused: tuple[str, ...] = ()) -> None:
    if containers.why_needed():  # mmdebstrap needs root and Debian's apt, so start from the official image
        install = f"apt-get update && apt-get install -y --no-install-recommends {' '.join(packages)}"
        containers.export(f"debian:{suite}-slim", install, folder / "root.tar")
        return
    options = [
        *("--variant=apt", f"--include={','.join(packages)}", "--dpkgopt=force-unsafe-io"),
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in unused),
    ]
    # It calls its helper by name, and the helper calls python3 for every package.
    path = [debian.unpacked("mmdebstrap") / "usr/bin", Path(sys.executable).parent, os.environ["PATH"]]
    env = {**os.environ, "PATH": os.pathsep.join(map(str, path))}
    run("mmdebstrap", *options, suite, folder / "root.tar", f"deb {debian.mirror()} {suite} main", env=env)


def _pushed(box: Sandbox, name: str) -> bool:
    repository, _, tag = name.partition(":")
    url = f"http://{box.registry}/v2/{repository}/tags/list"
    with requests.Session() as http:
        http.trust_env = False  # no proxy for loopback
        return tag in (http.get(url).json().get("tags") or [])


def extend(box: Sandbox, name: str, parent: str, steps: str, context: Path) -> str:
    """Push `parent` with these Dockerfile steps added, unless the name is there already, and return its reference."""
    reference = f"{box.registry}/{name}"
    if not _pushed(box, name):
        # In a folder of its own: BuildKit walks the Dockerfile's, and can miss it among files that come and go.
        with tempfile.TemporaryDirectory() as folder:
            dockerfile = Path(folder, "Dockerfile")
            dockerfile.write_text(f"FROM {parent}\n{steps}\n")
            output = f"type=image,name={reference},push=true,compression=gzip,compression-level=1"
            options = ["--network=host", "--provenance=false", "--file", str(dockerfile), "--output", output]
            box.docker("buildx", "build", *options, str(context))
    return reference
