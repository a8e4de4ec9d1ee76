#!/usr/bin/env python3
"""Usage: launcher.py COMPILER ARGUMENT...

Runs an extension's compiler through ccache, after correcting the flags that setup.py files hard-code.
"""

import os
import platform
import re
import sys

# AVX2 runs on every x86 GPU server.
BASELINES = {"x86_64": "-march=x86-64-v3", "aarch64": "-march=armv8-a"}


def with_standard(arguments, standard):
    """Raise an older -std to the one that torch's headers need."""
    return [max(flag, standard) if re.fullmatch(r"-std=c\+\+[12]\d", flag) else flag for flag in arguments]


def for_any_processor(arguments):
    """Replace -march=native, whose code may not run on another machine."""
    return [flag.replace("-march=native", BASELINES[platform.machine()]) for flag in arguments]


def for_wanted_gpus(arguments, arch_list):
    """Drop each -gencode for a GPU generation that is not in the list, unless none would be left."""
    generations = re.findall(r"(\d+)\.\d", arch_list)
    kept = []
    for flag in arguments:
        found = re.search(r"arch=compute_\w+,code=sm_(\d+)\d[af]?$", flag)
        if not found or found[1] in generations:
            kept.append(flag)
        elif flag.startswith("arch="):
            kept.pop()  # -gencode was the word before
    return kept if any("arch=compute_" in flag for flag in kept) else arguments


def main(command):
    command = for_any_processor(with_standard(command, os.environ["LAUNCHER_STANDARD"]))
    command = for_wanted_gpus(command, os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    # From here on gcc means the real one, also to nvcc.
    folders = os.environ["PATH"].split(":")
    os.environ["PATH"] = ":".join(folder for folder in folders if folder != os.environ["LAUNCHER_SHIMS"])
    os.execvp("ccache", ["ccache", *command])


if __name__ == "__main__":
    main(sys.argv[1:])
