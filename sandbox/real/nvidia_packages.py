"""Runs the recipes' NCCL and pinning code on NVIDIA's wheels, repacked as an apt archive under NVIDIA's names."""

import functools
import hashlib
import shutil
import tempfile
import time
import zipfile
from pathlib import Path

from sandbox.box import Sandbox
from sandbox.fakes import httpd, upstreams
from sandbox.host.process import SandboxError, run
from sandbox.images import bases
from sandbox.shipped import ROOT, Shipped, result, workplace

_WHEELS = ("nvidia-nccl-cu13==2.28.3", "nvidia-cudnn-cu13==9.14.0.64")
_NCCL, _CUDNN, _NVCC = "2.28.3-1+cuda13.0", "9.14.0.64-1", "13.0.88-1"
_CELL = "base-cuda13.0-debian12"


def _pack(archive: Path, name: str, version: str, files: dict[str, Path], depends: str = "libc6") -> None:
    """Add a package to the archive. `files` maps paths in it to files or folders, which links may stand for."""
    fields = f"Package: {name}\nVersion: {version}\nArchitecture: all\nDepends: {depends}\n"
    fields += f"Maintainer: Sandbox <sandbox@example.invalid>\nDescription: {name}\n"
    package = archive / f"{name}_{version}.deb".replace("+", "-")
    with tempfile.TemporaryDirectory(dir=archive) as folder:
        root = Path(folder, "root")
        (root / "DEBIAN").mkdir(parents=True)
        (root / "DEBIAN/control").write_text(fields)
        (root / "DEBIAN/triggers").write_text("activate-noawait ldconfig\n")
        for target, source in files.items():
            (root / target).parent.mkdir(parents=True, exist_ok=True)
            run("cp", "--archive", source, root / target)
        run("dpkg-deb", "--build", "-Znone", "--root-owner-group", root, package)
    digest = hashlib.sha256(package.read_bytes()).hexdigest()
    with (archive / "Packages").open("a") as index:
        print(f"{fields}Filename: {package.name}\nSize: {package.stat().st_size}\nSHA256: {digest}\n", file=index)


def _repack(archive: Path) -> None:
    work = archive / "unpacked"
    for wheel in bases.wheels("--no-deps", *_WHEELS).glob("*.whl"):
        with zipfile.ZipFile(wheel) as content:
            # cuDNN's engines are most of its bytes, and only a GPU needs them.
            names = [name for name in content.namelist() if "libcudnn_" not in name or "_graph" in name]
            content.extractall(work, names)
    for library, major, name, headers, version in (
        ("nccl", 2, "libnccl2", "libnccl-dev", _NCCL),
        ("cudnn", 9, "libcudnn9-cuda-13", "libcudnn9-dev-cuda-13", _CUDNN),
    ):
        folder = work / "nvidia" / library
        _pack(archive, name, version, {f"usr/lib/{file.name}": file for file in folder.glob("lib/*.so.*")})
        (link := work / f"lib{library}.so").symlink_to(f"lib{library}.so.{major}")
        files = {f"usr/include/{file.name}": file for file in folder.glob("include/*.h")}
        _pack(archive, headers, version, files | {f"usr/lib/{link.name}": link}, f"{name} (= {version})")
        # As in NVIDIA's archive, the newest version is for another CUDA. Being empty, it cannot pass unnoticed.
        _pack(archive, name, "99-1+cuda13.9", {})
        _pack(archive, headers, "99-1+cuda13.9", {}, f"{name} (= 99-1+cuda13.9)")
    _pack(archive, "cuda-nvcc-13-0", _NVCC, {"usr/local/cuda": bases.toolkit()})
    _pack(archive, "cuda-nvcc-13-0", "99-1", {})
    shutil.rmtree(work)


def _respond(archive: Path, request: httpd.Request) -> httpd.Answer:
    file = archive / Path(request.path).name
    return httpd.Answer(200, file.read_bytes()) if file.is_file() else httpd.Answer(404)


def _bases(box: Sandbox, address: str) -> tuple[str, str]:
    """Like NVIDIA's base and devel images: the second has NCCL and cuDNN on hold, and no NCCL headers."""
    with tempfile.TemporaryDirectory() as empty:
        steps = f"""
            RUN echo 'deb [trusted=yes] http://{address}/ ./' >/etc/apt/sources.list.d/cuda.list
            ENV CUDA_VERSION=13.0.2 PATH=/usr/local/cuda/bin:$PATH"""
        runtime = bases.extend(box, "nvidia/base:1", bases.cpu(box), steps, Path(empty))
        cudnn = f"libcudnn9-cuda-13={_CUDNN} libcudnn9-dev-cuda-13={_CUDNN}"
        install = f"apt-get install --yes libnccl2={_NCCL} {cudnn} cuda-nvcc-13-0={_NVCC}"
        steps = f"RUN apt-get update && {install} && apt-mark hold libnccl2 libcudnn9-cuda-13"
        return runtime, bases.extend(box, "nvidia/devel:1", runtime, steps, Path(empty))


def _expect(box: Sandbox, image: str, command: str, *expected: str) -> None:
    recipe = f"--volume={ROOT / 'dockerfiles/common'}:/recipe:ro"
    printed = box.docker("run", "--rm", "--network=host", recipe, image, "bash", "-ec", command)
    print(f"$ {command}\n{printed}", flush=True)
    if missing := [text for text in expected if text not in printed]:
        raise SandboxError(f"{image} did not print {', '.join(missing)}")


def main() -> None:
    start = time.monotonic()
    archive = bases.cached("nvidia-archive", _WHEELS, _repack)
    with workplace("nvidia-packages") as box, httpd.serve(functools.partial(_respond, archive)) as address:
        runtime, devel = _bases(box, address)
        print("A base with no NCCL gets the one for its CUDA.")
        _expect(box, runtime, "/recipe/install-nccl.sh >&2; /recipe/pinned-packages.sh libnccl2", f"libnccl2={_NCCL}")

        upstreams.create(box)
        settings = upstreams.override(box)
        settings["vars"] |= {"features": "cuda cudnn nccl lapack", "nvcc": True, "nccl-version": "2.28.3"}
        settings["variants"]["base"]["vars"] = {"devel": devel, "runtime": runtime}
        settings["build"]["network"] = "host"
        nightly = Shipped(box, box.folder)
        nightly.override(settings)
        record = nightly.json("build", "--date", "2026-01-01T05:00Z", "--cell", _CELL, "--image", "nightly-torch")
        image = result(record, "nightly-torch")["reference"]

        print("The image gets the versions that torch was compiled with, and an nvcc that works.")
        pins = (f"libnccl2={_NCCL}", f"libcudnn9-cuda-13={_CUDNN}", f"cuda-nvcc-13-0={_NVCC}")
        _expect(box, image, "/recipe/pinned-packages.sh 'libnccl.*|libcudnn.*|cuda-.*'", *pins)
        _expect(box, image, "python -c 'from torch import _C; print(_C.nccl, _C.cudnn)'", "22803 91400")
        _expect(box, image, "echo '__global__ void k() {}' >k.cu; nvcc -c k.cu; ls k.o", "k.o")
    print(f"Done in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
