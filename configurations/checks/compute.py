"""torch computes, learns and compiles on the CPU. gpu.py runs most of these cases on a GPU too."""

import importlib.util

import torch
from common import run
from torch import nn
from torch.testing import assert_close

TYPES = (torch.float16, torch.float32, torch.float64)


def small_network(device):
    layers = (nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4 * 5 * 5, 1))
    return nn.Sequential(*layers).to(device)


def openmp():
    print(torch.__config__.parallel_info())
    assert torch.backends.openmp.is_available(), "torch was built without OpenMP"


def numpy_arrays():
    import numpy

    assert (torch.from_numpy(numpy.arange(4)) * 2).numpy().tolist() == [0, 2, 4, 6]


def convolution(device="cpu"):
    image, weight = torch.randn(2, 4, 20, 30).double(), torch.randn(6, 4, 3, 5).double()
    shape = {"stride": (2, 1), "padding": (4, 2), "dilation": (3, 1)}
    expected = weight.flatten(1) @ nn.functional.unfold(image, (3, 5), **shape)
    for dtype in TYPES:
        result = nn.functional.conv2d(image.to(device, dtype), weight.to(device, dtype), **shape)
        assert_close(result.flatten(2).cpu().double(), expected, atol=0.1, rtol=0.01)


def singular_values(device="cpu"):
    for dtype in (torch.float32, torch.float64):
        for shape in ((5, 3), (4, 50, 100)):
            matrix = torch.randn(shape, device=device, dtype=dtype)
            left, values, right = torch.linalg.svd(matrix, full_matrices=False)
            assert_close(left @ torch.diag_embed(values) @ right, matrix, atol=1e-2, rtol=1e-2)


def training_step(device="cpu"):
    network = small_network(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    images, labels = torch.rand(16, 1, 12, 12, device=device), torch.ones(16, 1, device=device)
    before = nn.functional.mse_loss(network(images), labels)
    before.backward()
    optimizer.step()
    after = nn.functional.mse_loss(network(images), labels)
    assert after < before, f"the loss went from {before} to {after}"


def torch_compile(device="cpu"):
    def function(x):
        return (x.sin() + x.cos()).softmax(-1)

    for dtype in TYPES:
        x = torch.rand(64, 64, device=device, dtype=dtype)
        # Compiled code keeps float32 between the operations, where eager code rounds to float16 after each.
        tolerance = {"rtol": 1e-2, "atol": 1e-5} if dtype == torch.float16 else {}
        assert_close(torch.compile(function, fullgraph=True)(x), function(x), **tolerance)


def autotuned_network(device="cpu"):
    network, images = small_network(device), torch.rand(16, 1, 12, 12, device=device)
    with torch.no_grad():
        assert_close(torch.compile(network, mode="max-autotune")(images), network(images), atol=1e-2, rtol=1e-2)


def vector_instructions():
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    assert pick_vec_isa(), "torch.compile finds no vector instructions that it can use, and would write slow code"


EAGER = (convolution, singular_values, training_step)
COMPILED = (torch_compile, autotuned_network)

if __name__ == "__main__":
    torch.manual_seed(0)
    # torch works without numpy, and an image of torch alone may lack it.
    with_numpy = [numpy_arrays] if importlib.util.find_spec("numpy") else []
    run(openmp, *with_numpy, *EAGER, *COMPILED, vector_instructions)
