"""One round of GPU timings, in $NIGHTLY_OUT/benchmark.json. nightly repeats it and does the statistics."""

import json
import os
import statistics
import time
from pathlib import Path

import torch
from torch.nn import functional


def random(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.float16)


def matmul():
    a, b = random(2, 4096, 4096)
    return lambda: a @ b


def convolution():
    images = random(256, 128, 56, 56).to(memory_format=torch.channels_last)
    weight = random(128, 128, 3, 3).to(memory_format=torch.channels_last)
    return lambda: functional.conv2d(images, weight, padding=1)


def attention():
    query, key, value = random(3, 4, 16, 2048, 64)
    return lambda: functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def compiled_norm():
    x = random(65536, 4096)  # large enough that the GPU, not Python, sets the pace
    compiled = torch.compile(lambda x: functional.gelu(functional.layer_norm(x, (4096,))), fullgraph=True)
    return lambda: compiled(x)


def launch_overhead():
    x = random(8)
    return lambda: x + x


def microseconds(work, calls=50, batches=20):
    def batch():
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls * 1e6

    # The first batches compile, choose algorithms and raise the clocks.
    for _ in range(5):
        batch()
    return statistics.median(batch() for _ in range(batches))


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = (matmul, convolution, attention, compiled_norm, launch_overhead)
    results = [{"name": case.__name__, "unit": "us", "value": microseconds(case())} for case in cases]
    for result in results:
        print("{name}: {value:.1f} {unit}".format(**result))
    Path(os.environ.get("NIGHTLY_OUT", "."), "benchmark.json").write_text(json.dumps(results))
