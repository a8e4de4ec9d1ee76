"""NVIDIA's wheels, laid out as /usr/local/cuda. The CUDA images themselves would need a hub."""

import re
import shutil
import tempfile
import zipfile
from pathlib import Path

from sandbox.host.process import run

_PARTS = "nvcc,crt,nvvm,nvrtc,cudart,cupti,nvtx,profiler,nvml,cublas,cufft,curand,cusolver,cusparse,nvjitlink"
COMPILER = tuple(f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm"))
FOR_PYTORCH = (
    f"cuda-toolkit[{_PARTS}]==13.0.2",
    "nvidia-cudnn-cu13==9.19.0.56",
    "nvidia-cudnn-frontend==1.14.1",
    "nvidia-nccl-cu13==2.28.9",
    "nvidia-cuda-cccl-cu12==12.8.90",  # pytorch 2.6 uses what CCCL 3 has removed
)
# Where the wheels keep their bin, include and lib. The last has the headers of cuDNN's frontend.
_ROOTS = ("nvidia/cu13", "nvidia/cudnn", "nvidia/nccl", "nvidia/cuda_cccl", ".")


def unpack(wheels: Path, folder: Path) -> None:
    """Unpack the wheels, and add what an installed toolkit has and a wheel cannot hold."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as unpacked:
        for wheel in wheels.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(unpacked)
        for root in _ROOTS:
            for part in ("bin", "include", "lib", "nvvm"):
                source = Path(unpacked, root, part)
                if source.is_dir():
                    shutil.copytree(source, folder / part, copy_function=shutil.move, dirs_exist_ok=True)
    (folder / "lib/libnvvm.so.4").unlink()
    for program in folder.glob("**/bin/*"):
        program.chmod(0o755)
    (folder / "lib64").symlink_to("lib")
    for library in list(folder.glob("lib/*.so.*")):
        link = library.with_name(re.sub(r"\.so\..*", ".so", library.name))
        if not link.exists():
            link.symlink_to(library.name)


def add_driver_stub(folder: Path) -> None:
    """No wheel has the stand-in for the driver that programs are linked against."""
    with tempfile.TemporaryDirectory() as work:
        prefix = Path(work, "stub")
        options = ("--quiet", "--yes", "--no-deps", "--prefix", prefix, "--channel", "conda-forge")
        run("micromamba", "create", *options, "cuda-driver-dev_linux-64=13.0.96")
        shutil.copytree(prefix / "targets/x86_64-linux/lib/stubs", folder / "lib/stubs")
