"""Usage: require_features.py "cuda cudnn nccl lapack"

pytorch's build only warns about a library that it cannot find. This makes it an error.
"""

import sys
from pathlib import Path

import torch


def loaded(library):
    """For a feature that torch has no question for, or answers only on a GPU."""
    return f"/{library}.so" in Path("/proc/self/maps").read_text()


QUESTIONS = {
    "cuda": lambda: torch.backends.cuda.is_built(),
    "cudnn": lambda: torch.backends.cudnn.is_available(),
    "nccl": lambda: torch.distributed.is_available() and torch.distributed.is_nccl_available(),
    "mpi": lambda: torch.distributed.is_available() and torch.distributed.is_mpi_available(),
    "cusparselt": lambda: loaded("libcusparseLt"),
    "cufile": lambda: loaded("libcufile"),
    "nvshmem": lambda: loaded("libnvshmem_host"),
    "cudss": lambda: loaded("libcudss"),
    "lapack": lambda: torch._C.has_lapack,
}

missing = [name for name in sys.argv[1].split() if not QUESTIONS[name]()]
if missing:
    sys.exit(f"error: torch was built without {', '.join(missing)}; CMake's warnings above say why")
