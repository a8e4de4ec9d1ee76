"""Compiles with Inductor for the CPU and with Triton for an H100, which need not be there, and counts cache hits."""

import json
import os
import time
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from triton.backends.compiler import GPUTarget


@triton.jit
def softmax(source, target, width: tl.constexpr):
    offsets = tl.program_id(0) * width + tl.arange(0, width)
    row = tl.load(source + offsets)
    powers = tl.exp(row - tl.max(row))
    tl.store(target + offsets, powers / tl.sum(powers))


def with_triton():
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    signature = {"source": "*fp32", "target": "*fp32", "width": "constexpr"}
    for width in (256, 512, 1024, 2048, 4096, 8192):
        source = triton.compiler.ASTSource(softmax, signature, {"width": width})
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
    return hits.count(True), hits.count(False)


def with_inductor():
    def function(x):
        return torch.nn.functional.gelu(x * 2).softmax(-1)

    x = torch.randn(64, 64)
    torch.testing.assert_close(torch.compile(function, fullgraph=True)(x), function(x))
    return counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]


if __name__ == "__main__":
    results = {}
    for name, work in (("triton", with_triton), ("inductor", with_inductor)):
        start = time.monotonic()
        hits, misses = work()
        results[name] = {"hits": hits, "misses": misses, "seconds": time.monotonic() - start}
    print(results)
    Path(os.environ["NIGHTLY_OUT"], "kernels.json").write_text(json.dumps(results))
