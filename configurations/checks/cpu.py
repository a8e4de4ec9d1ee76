"""What can be known of the torch image without a GPU.

LOCKED holds NAME=VERSION+gitCOMMIT for each package (VERSION may be *), and FEATURES what torch must have.
"""

import importlib
import importlib.metadata
import os

from common import require_libraries, run

LOCKED = dict(entry.split("=") for entry in os.environ["LOCKED"].split())


def imports():
    for name in LOCKED:
        importlib.import_module(name)


def versions_match_the_lock():
    for name, locked in LOCKED.items():
        version, _, commit = locked.partition("+git")
        installed = importlib.metadata.version(name)
        public, _, local = installed.partition("+")
        assert version in ("*", public) and f"git{commit[:8]}" in local, f"{name} is {installed}, not {locked}"


def features_are_compiled_in():
    import torch
    import torchvision

    present = {
        "cuda": torch.backends.cuda.is_built(),
        "cudnn": torch.backends.cudnn.is_available(),
        "nccl": torch.distributed.is_available() and torch.distributed.is_nccl_available(),
        "lapack": torch._C.has_lapack,
    }
    missing = [name for name in os.environ["FEATURES"].split() if not present[name]]
    assert not missing, f"torch has no {', '.join(missing)}"
    assert torchvision.extension._has_ops(), "torchvision cannot load its compiled ops"


def no_library_is_missing():
    require_libraries(*LOCKED)


def matmul():
    import torch

    product = (torch.tensor([[1.0, 2.0], [3.0, 4.0]]) @ torch.tensor([[5.0, 6.0], [7.0, 8.0]])).tolist()
    assert product == [[19, 22], [43, 50]], f"expected [[19, 22], [43, 50]], got {product}"


run(imports, versions_match_the_lock, features_are_compiled_in, no_library_is_missing, matmul)
