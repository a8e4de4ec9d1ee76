"""Every extra, a user's own too, loads its compiled code and lacks no library. Needs no GPU."""

import importlib
import importlib.metadata
from pathlib import Path

import torch  # noqa: F401  (extensions expect its libraries to be loaded)
from common import deepspeed_ops, extras, libraries_of, require_libraries, run


def loads(extra):
    """The case for one extra: it imports each top-level module that is compiled or holds compiled code."""

    def case():
        if extra == "deepspeed":
            deepspeed_ops()
        root = importlib.metadata.distribution(extra).locate_file("")
        tops = {Path(file).relative_to(root).parts[0] for file in libraries_of(extra)}
        modules = {top.partition(".")[0] for top in tops if not top.endswith(".libs")}
        for module in sorted(modules | ({extra} if (root / extra).is_dir() else set())):
            importlib.import_module(module)

    case.__name__ = extra
    return case


def no_library_is_missing():
    require_libraries("torch", *extras())


run(*map(loads, extras()), no_library_is_missing)
