"""A miniature of torch: what the recipes and the CPU check ask of it."""

import ctypes
from types import SimpleNamespace

import typing_extensions  # noqa: F401  (a dependency that the recipe must install)

from torch import _C

__version__ = _C.version
_C.has_lapack = hasattr(_C, "lapack")
backends = SimpleNamespace(
    cuda=SimpleNamespace(is_built=lambda: hasattr(_C, "cuda")),
    cudnn=SimpleNamespace(is_available=lambda: hasattr(_C, "cudnn"), version=lambda: _C.cudnn),
)
cuda = SimpleNamespace(nccl=SimpleNamespace(version=lambda: divmod(int(_C.nccl) // 100, 100)))
distributed = SimpleNamespace(is_available=lambda: True, is_nccl_available=lambda: hasattr(_C, "nccl"))


class tensor:
    def __init__(self, rows):
        self.size = len(rows)
        self.values = (ctypes.c_double * self.size**2)(*(value for row in rows for value in row))

    def __matmul__(self, other):
        result = tensor([[0] * self.size] * self.size)
        ctypes.CDLL(_C.__file__).matmul(self.size, self.values, other.values, result.values)
        return result

    def tolist(self):
        return [self.values[row * self.size : (row + 1) * self.size] for row in range(self.size)]
