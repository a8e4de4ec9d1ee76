"""DeepSpeed's CPU Adam op was compiled into the image, and takes the same step as torch's own optimizer."""

import torch
from common import deepspeed_build, run


def cpu_adam_step():
    build = deepspeed_build()
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    torch.manual_seed(0)
    start, gradient = torch.randn(2, 4099)
    ours, reference = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.clone())
    ours.grad, reference.grad = gradient.clone(), gradient.clone()

    optimizer = DeepSpeedCPUAdam([ours], lr=0.1, weight_decay=0.01)
    op = optimizer.ds_opt_adam
    assert op.__name__ == "deepspeed.ops.adam.cpu_adam_op", f"the op was compiled just now, as {op.__file__}"
    optimizer.step()
    torch.optim.AdamW([reference], lr=0.1, weight_decay=0.01).step()
    torch.testing.assert_close(ours, reference)
    print(f"DeepSpeed {build['version']} on torch {torch.__version__}, with {op.__file__}")
    print(f"one step moved a weight from {start[0]:.4f} to {ours[0]:.4f}; AdamW gives {reference[0]:.4f}")


run(cpu_adam_step)
