from pathlib import Path
from types import SimpleNamespace

from triton import _C

__version__ = _C.version


def jit(function):
    return function


def compile(source, target):
    return SimpleNamespace(asm={"cubin": Path(_C.__file__).read_bytes()})
