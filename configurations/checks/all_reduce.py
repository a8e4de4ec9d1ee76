"""All-reduces over every GPU of every node, verifies the sums, and writes the bus bandwidth to benchmark.json.

With BACKEND=gloo it runs on the CPU instead, with two processes on each node.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import distributed, multiprocessing

BACKEND = os.environ.get("BACKEND", "nccl")
NODES, NODE = int(os.environ.get("NIGHTLY_NODES", 1)), int(os.environ.get("NIGHTLY_NODE", 0))
# NCCL takes other algorithms for small messages than for large ones.
MEBIBYTES = (1, 256) if BACKEND == "nccl" else (1, 8)


def verify(count, dtype, device):
    """Each element differs from its neighbours, so a piece that lands in the wrong place shows too."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    pattern = torch.arange(count, device=device) % 251
    values = (pattern + rank).to(dtype)
    distributed.all_reduce(values)
    wrong = int((values != pattern * ranks + ranks * (ranks - 1) // 2).sum())
    assert not wrong, f"rank {rank} has {wrong} wrong sums among {count} of {dtype}"


def seconds_for(count, device, calls=10):
    values, times = torch.zeros(count, device=device), []
    for _ in range(6):
        distributed.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            distributed.all_reduce(values)
        values[0].item()  # waits for the GPU
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def work(local_rank, per_node):
    device = torch.device("cuda", local_rank) if BACKEND == "nccl" else torch.device("cpu")
    if BACKEND == "nccl":
        torch.cuda.set_device(device)
    rank, ranks = NODE * per_node + local_rank, NODES * per_node
    distributed.init_process_group(BACKEND, rank=rank, world_size=ranks)
    results = []
    for mebibytes in MEBIBYTES:
        count = mebibytes << 18
        verify(count + 3, torch.float32, device)
        verify(count + 3, torch.int32, device)
        # As nccl-tests defines it: what each link carries, which does not depend on the number of ranks.
        bandwidth = 4 * count * 2 * (ranks - 1) / ranks / seconds_for(count, device) / 1e9
        name = f"bus bandwidth at {mebibytes} MiB"
        results.append({"name": name, "unit": "GB/s", "value": bandwidth, "higher_is_better": True})
    distributed.destroy_process_group()
    if rank == 0:
        print(f"the sums of {ranks} ranks on {NODES} nodes are right")
        for result in results:
            print("{name}: {value:.2f} {unit}".format(**result))
        Path(os.environ.get("NIGHTLY_OUT", "."), "benchmark.json").write_text(json.dumps(results))


if __name__ == "__main__":
    os.environ["MASTER_ADDR"] = os.environ.get("NIGHTLY_LEADER", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    processes = torch.cuda.device_count() if BACKEND == "nccl" else 2
    if not processes:
        sys.exit("error: torch sees no GPU")
    multiprocessing.spawn(work, (processes,), processes)
