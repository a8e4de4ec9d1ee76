"""Each extra does what it can do of its job without a GPU. extras_gpu.py has the rest."""

import tempfile

import torch
from common import deepspeed_ops, installed, require_same_step, run, torch_beside_the_extras


def deepspeed():
    compiled = deepspeed_ops()
    from deepspeed.ops.op_builder.all_ops import ALL_OPS

    # Only load() knows the order in which ops need each other.
    ops = {name: ALL_OPS[name].load() for name in compiled}
    for name, op in ops.items():
        assert op.__name__.startswith("deepspeed."), f"{name} was compiled just now, as {op.__file__}"
    print(f"DeepSpeed has {', '.join(ops)}")

    if "cpu_adam" in ops:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        require_same_step(DeepSpeedCPUAdam, torch.optim.AdamW, "cpu")
    if "async_io" in ops:
        # Direct I/O wants aligned memory, which the handle hands out.
        handle = ops["async_io"].aio_handle()
        written, read = (handle.new_cpu_locked_tensor(1 << 14, torch.empty(0, dtype=torch.uint8)) for _ in range(2))
        written.random_(256)
        with tempfile.TemporaryDirectory() as folder:
            handle.sync_pwrite(written, f"{folder}/tensor")
            handle.sync_pread(read, f"{folder}/tensor")
        assert torch.equal(read, written), "async_io read back other bytes than it wrote"


def apex():
    import apex_C

    parts = [torch.randn(3, 5), torch.randn(7)]
    torch.testing.assert_close(apex_C.unflatten(apex_C.flatten(parts), parts), parts)


def xformers():
    import xformers.ops

    hollow = "xFormers has no attention kernel. From 0.0.36 they come from mslk; see docs/recipes.md"
    assert hasattr(xformers.ops, "memory_efficient_attention"), hollow
    kernels = [op.NAME for op in xformers.ops.fmha.ALL_FW_OPS if op.is_available()]
    assert kernels, hollow
    print(f"xFormers has {', '.join(kernels)}")
    # Where it has compiled code of its own, it only warns if that does not load.
    if error := getattr(getattr(xformers, "_cpp_lib", None), "_cpp_library_load_exception", None):
        raise error


torch.manual_seed(0)
run(*installed(deepspeed, apex, xformers), torch_beside_the_extras("cpu"))
