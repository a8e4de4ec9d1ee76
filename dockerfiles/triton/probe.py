"""Compiles a kernel down to machine code, which needs no GPU. A triton that imports can still lack ptxas, or crash."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def double(values):
    places = values + tl.arange(0, 128)
    tl.store(places, 2 * tl.load(places))


kernel = triton.compile(ASTSource(double, {"values": "*fp32"}), target=GPUTarget("cuda", 90, 32))
assert kernel.asm["cubin"].startswith(b"\x7fELF")
