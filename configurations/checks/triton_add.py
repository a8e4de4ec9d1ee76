"""A Triton kernel for gpu.py, in a file of its own because an image of torch alone has no triton."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, size, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    inside = offsets < size
    tl.store(out + offsets, tl.load(x + offsets, inside) + tl.load(y + offsets, inside), inside)
