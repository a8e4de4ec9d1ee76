"""Each extra that the image has can load its compiled code. Needs no GPU."""

import importlib
import importlib.metadata

import torch
from common import deepspeed_build, require_libraries, run


def deepspeed():
    build = deepspeed_build()
    from deepspeed.ops.op_builder.all_ops import ALL_OPS

    for name, compiled in build["installed_ops"].items():
        if compiled:
            importlib.import_module(ALL_OPS[name].absolute_name())


def apex():
    for module in ("apex", "apex_C", *(["amp_C"] if torch.backends.cuda.is_built() else [])):
        importlib.import_module(module)


def xformers():
    importlib.import_module("xformers.ops")


def no_library_is_missing():
    require_libraries("torch", *(extra.__name__ for extra in extras))


installed = {found.name.lower() for found in importlib.metadata.distributions()}
extras = [extra for extra in (deepspeed, apex, xformers) if extra.__name__ in installed]
run(*extras, no_library_is_missing)
