"""Usage: require_features.py "cuda cudnn nccl lapack"

pytorch's build only warns about a library that it cannot find. This makes it an error.
"""

import sys

import torch

present = {
    "cuda": torch.backends.cuda.is_built(),
    "cudnn": torch.backends.cudnn.is_available(),
    "nccl": torch.distributed.is_available() and torch.distributed.is_nccl_available(),
    "lapack": torch._C.has_lapack,
}
if missing := [name for name in sys.argv[1].split() if not present[name]]:
    sys.exit(f"error: torch was built without {', '.join(missing)}; CMake's warnings above say why")
