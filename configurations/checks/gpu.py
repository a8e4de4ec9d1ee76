"""Each GPU library that the image carries computes the right answer on one GPU."""

import tempfile

import torch
import torch.distributed as dist
import torchvision
import triton
import triton.language as tl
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


@triton.jit
def add(x, y, out, size, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    inside = offsets < size
    tl.store(out + offsets, tl.load(x + offsets, inside) + tl.load(y + offsets, inside), inside)


def triton_kernel():
    x, y, out = torch.randn(3, 10_000, device="cuda")
    add[(triton.cdiv(len(x), 1024),)](x, y, out, len(x), block=1024)
    assert_close(out, x + y)


def torch_compile():
    def function(x):
        return torch.nn.functional.gelu(x * 2).softmax(-1)

    x = torch.randn(256, 256, device="cuda")
    assert_close(torch.compile(function, fullgraph=True)(x), function(x))


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, triton {triton.__version__} on {torch.cuda.get_device_name()}")
    run(matmul, cusolver, cudnn, torchvision_nms, nccl, triton_kernel, torch_compile)
