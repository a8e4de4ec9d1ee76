"""Each extra does its main job on one GPU, and gets what torch's own code gets."""

import importlib.util

import torch
from common import deepspeed_ops, installed, require_same_step, run, torch_beside_the_extras
from torch.nn import functional


def require_same(function, reference, *inputs):
    """The outputs and the inputs' gradients must agree. The reference runs in full precision."""
    results = []
    for compute, precision in ((function, inputs[0].dtype), (reference, torch.float32)):
        leaves = [tensor.to(precision, copy=True).requires_grad_() for tensor in inputs]
        output = compute(*leaves)
        weights = torch.arange(output.numel(), device="cuda").sin().view(output.shape)
        gradients = torch.autograd.grad(output, leaves, weights.to(output.dtype))
        results.append([tensor.float() for tensor in (output, *gradients)])
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)


def require_attention(function):
    """`function` takes a query, key and value of shape (batch, position, head, channel), and masks the future."""

    def reference(*inputs):
        heads_first = (tensor.transpose(1, 2) for tensor in inputs)
        return functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    require_same(function, reference, *torch.randn(3, 2, 256, 4, 64, device="cuda", dtype=torch.float16))


def deepspeed():
    compiled = deepspeed_ops()
    from deepspeed.ops.adam import FusedAdam
    from deepspeed.ops.lamb import FusedLamb

    if "fused_adam" in compiled:
        require_same_step(FusedAdam, torch.optim.AdamW, "cuda")
    if "fused_lamb" in compiled:
        # torch has no LAMB to compare with, but any first step goes against the gradient.
        weights = torch.nn.Parameter(torch.ones(4099, device="cuda"))
        weights.grad = torch.randn_like(weights)
        FusedLamb([weights], lr=0.1).step()
        assert torch.equal((1 - weights).sign(), weights.grad.sign()), "FusedLamb did not follow the gradient"


def apex():
    from apex.normalization.fused_layer_norm import fused_layer_norm
    from apex.optimizers import FusedAdam

    require_same_step(FusedAdam, torch.optim.AdamW, "cuda")
    x = torch.randn(32, 512, device="cuda")
    require_same(lambda x: fused_layer_norm(x, (512,), 1e-5), lambda x: functional.layer_norm(x, (512,)), x)
    if importlib.util.find_spec("xentropy_cuda"):
        from apex.contrib.xentropy import SoftmaxCrossEntropyLoss

        labels = torch.randint(1, 512, (32,), device="cuda")  # to Apex, 0 is padding
        require_same(
            lambda x: SoftmaxCrossEntropyLoss.apply(x, labels),
            lambda x: functional.cross_entropy(x, labels, reduction="none"),
            x,
        )


def xformers():
    from xformers import ops

    require_attention(lambda *inputs: ops.memory_efficient_attention(*inputs, attn_bias=ops.LowerTriangularMask()))


def flash_attn():
    from flash_attn import flash_attn_func

    require_attention(lambda *inputs: flash_attn_func(*inputs, causal=True))


def transformer_engine():
    import transformer_engine.pytorch as te

    attention = te.DotProductAttention(4, 64, qkv_format="bshd", attn_mask_type="causal")
    require_attention(lambda *inputs: attention(*inputs).unflatten(-1, (4, 64)))
    layer = te.Linear(256, 128, bias=False, params_dtype=torch.float16)
    x = torch.randn(64, 256, device="cuda", dtype=torch.float16)
    require_same(layer, lambda x: functional.linear(x, layer.weight.float()), x)


def causal_conv1d():
    from causal_conv1d import causal_conv1d_fn

    def reference(x, weight):
        return functional.conv1d(x, weight.unsqueeze(1), padding=3, groups=64)[..., :128]

    require_same(causal_conv1d_fn, reference, torch.randn(2, 64, 128, device="cuda"), torch.randn(64, 4, device="cuda"))


torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False
print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
known = installed(deepspeed, apex, xformers, flash_attn, transformer_engine, causal_conv1d)
run(*known, torch_beside_the_extras("cuda"))
