"""Each GPU library that the image carries computes the right answer on one GPU."""

import functools
import importlib.util
import os
import subprocess
import sys
import tempfile

import compute
import torch
import torch.distributed as dist
from common import run
from torch.testing import assert_close


def matmul():
    a, b = torch.randn(2, 512, 512)
    assert_close((a.cuda() @ b.cuda()).cpu(), a @ b, atol=1e-3, rtol=1e-3)


def cusolver():
    a = torch.randn(64, 64, dtype=torch.float64) + 64 * torch.eye(64)
    assert_close(torch.linalg.inv(a.cuda()).cpu(), torch.linalg.inv(a))


def cudnn():
    image, weight = torch.randn(4, 8, 32, 32), torch.randn(16, 8, 3, 3)
    # Called by name, because conv2d would quietly fall back to another implementation.
    result = torch.cudnn_convolution(image.cuda(), weight.cuda(), (0, 0), (1, 1), (1, 1), 1, False, True, False)
    assert_close(result.cpu(), torch.nn.functional.conv2d(image, weight), atol=1e-3, rtol=1e-3)


def torchvision_nms():
    import torchvision

    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]], device="cuda")
    kept = torchvision.ops.nms(boxes, torch.tensor([0.9, 0.8, 0.7], device="cuda"), 0.5).tolist()
    assert kept == [0, 2], f"kept boxes {kept}"


def nccl():
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl", init_method=f"file://{folder}/store", rank=0, world_size=1)
        try:
            sent, gathered = torch.arange(8.0, device="cuda"), torch.zeros(8, device="cuda")
            dist.all_reduce(sent)
            dist.all_gather([gathered], sent)
            assert_close(gathered.cpu(), torch.arange(8.0))
        finally:
            dist.destroy_process_group()


def cusparselt():
    if torch.cuda.get_device_capability() < (8, 0):
        return  # it has no code for older GPUs
    # Two of every four weights are zero, which is the pattern that it compresses.
    weights = (torch.randn(128, 128) * torch.tensor([1, 1, 0, 0]).repeat(128, 32)).half().cuda()
    inputs = torch.randn(128, 128).half().cuda()
    assert_close(torch._cslt_sparse_mm(torch._cslt_compress(weights), inputs), weights @ inputs, atol=0.05, rtol=0.01)


def cufile():
    with tempfile.NamedTemporaryFile() as file:
        try:
            torch.cuda.gds.GdsFile(file.name, os.O_RDWR)
        except RuntimeError as error:
            # Few file systems allow GPUDirect Storage. This refusal comes from cuFile, so it is there and works.
            assert "cuFileHandleRegister failed" in str(error), error


def nvshmem():
    assert torch._C._distributed_c10d._is_nvshmem_available(), "NVSHMEM cannot be loaded"


def cudss():
    matrix, wanted = 2 * torch.eye(8, device="cuda"), torch.rand(8, device="cuda")
    assert_close(torch.sparse.spsolve(matrix.to_sparse_csr(), matrix @ wanted), wanted)


def autocast():
    with torch.autocast("cuda"):
        result = torch.nn.Conv2d(3, 3, 3).cuda()(torch.randn(1, 3, 24, 24, device="cuda"))
    assert result.dtype == torch.float16 and result.isfinite().all()


def a_failed_kernel_raises():
    # In a process of its own, because CUDA is unusable after it.
    code = "import torch; torch._assert_async(torch.tensor(0, device='cuda')); torch.cuda.synchronize()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1 and "device-side assert" in done.stderr, f"it ended with {done.returncode}"


def triton_kernel():
    from triton_add import add

    x, y, out = torch.randn(3, 10_000, device="cuda")
    add[(10,)](x, y, out, len(x), block=1024)
    assert_close(out, x + y)


def on_gpu(case):
    return functools.wraps(case)(lambda: case("cuda"))


def cases():
    chosen = [matmul, cusolver, autocast, a_failed_kernel_raises, *map(on_gpu, compute.EAGER)]
    for case in (cudnn, nccl, cusparselt, cufile, nvshmem, cudss):
        if case.__name__ in os.environ["FEATURES"].split():
            chosen.append(case)
    # An image of torch alone has neither. The check cpu fails if one is missing that should be there.
    if importlib.util.find_spec("torchvision"):
        chosen.append(torchvision_nms)
    if importlib.util.find_spec("triton"):
        chosen += [triton_kernel, *map(on_gpu, compute.COMPILED)]
    return chosen


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"torch {torch.__version__} for CUDA {torch.version.cuda} on {torch.cuda.get_device_name()}")
    run(*cases())
