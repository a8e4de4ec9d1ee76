"""What can be known of the torch image without a GPU.

LOCKED holds NAME=VERSION+gitCOMMIT for each package (VERSION may be *), or NAME=VERSION for one that came as a wheel.
FEATURES holds what torch was built with.
"""

import ctypes
import importlib
import importlib.metadata
import os

from common import require_libraries, run

LOCKED = dict(entry.split("=") for entry in os.environ["LOCKED"].split())
FEATURES = os.environ["FEATURES"].split()


def imports():
    for name in LOCKED:
        importlib.import_module(name)


def versions_match_the_lock():
    for name, locked in LOCKED.items():
        version, _, commit = locked.partition("+git")
        installed = importlib.metadata.version(name)
        public, _, local = installed.partition("+")
        same_commit = version in ("*", public) and f"git{commit[:8]}" in local
        assert installed == locked or same_commit, f"{name} is {installed}, not {locked}"
        print(f"{name} {installed}")


def nvidia_libraries_are_new_enough():
    """The wheel may have been compiled in another base, and uses the cuDNN and NCCL of this one."""
    import torch

    if "cudnn" in FEATURES:
        print(f"cuDNN {torch.backends.cudnn.version()}")  # raises if it is older than the one compiled against
    if "nccl" in FEATURES:
        code = ctypes.c_int()
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(code))
        found = (code.value // 10000, code.value // 100 % 100)
        compiled = torch.cuda.nccl.version()[:2]
        assert found >= compiled, f"torch was compiled against NCCL {compiled}, and the image has {found}"


def no_library_is_missing():
    require_libraries(*LOCKED)


def matmul():
    import torch

    product = (torch.tensor([[1.0, 2.0], [3.0, 4.0]]) @ torch.tensor([[5.0, 6.0], [7.0, 8.0]])).tolist()
    assert product == [[19, 22], [43, 50]], f"expected [[19, 22], [43, 50]], got {product}"


run(imports, versions_match_the_lock, nvidia_libraries_are_new_enough, no_library_is_missing, matmul)
