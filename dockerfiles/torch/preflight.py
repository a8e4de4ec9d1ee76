"""Usage: preflight.py "cuda cudnn nccl lapack", in a checkout of pytorch.

Finds in seconds what would otherwise fail, or be left out with a warning, hours into the build. The oldest versions
that pytorch takes are read from the checkout.
"""

import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

CXX = shlex.split(os.environ.get("CXX", "c++"))


def probe(compiler, source, *flags, problem, suffix=".cpp"):
    """Compile, link and run a small program, and return what it prints."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"probe{suffix}").write_text(f"#include <cstdio>\n{source}\n")
        for command in ([*compiler, f"probe{suffix}", *flags, "-o", "probe"], ["./probe"]):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                # Set apart, so that the message below and not the compiler's is taken for the cause.
                print(re.sub(r"(?i)error:|undefined reference to|cannot find", "-", done.stderr), file=sys.stderr)
                sys.exit(f"error: {problem}")
        return done.stdout


def require(name, found, file, pattern):
    """Stop if the version is below the one that `pattern` finds in that file of pytorch."""
    stated = re.search(pattern, Path(file).read_text()) if Path(file).exists() else None
    if not stated:
        print(f"note: {file} names no oldest {name}, so {name} {found} goes unchecked")
    elif Version(found) < Version(oldest := ".".join(stated.groups())):
        sys.exit(f"error: this pytorch needs {name} {oldest} or newer, and the devel base has {found}")
    else:
        print(f"{name} {found} is new enough")


def folders(include, library):
    """Flags for the variables with which a base tells pytorch where a library is."""
    return [flag + os.environ[name] for flag, name in (("-I", include), ("-L", library)) if name in os.environ]


def python():
    allowed = tomllib.loads(Path("pyproject.toml").read_text()).get("project", {}).get("requires-python", "")
    if platform.python_version() not in SpecifierSet(allowed):
        sys.exit(f"error: this pytorch needs Python {allowed}, and the devel base has {platform.python_version()}")


def compiler():
    source = '#include <concepts>\nint main() { printf("%d.%d", __GNUC__, __GNUC_MINOR__); }'
    version = probe(CXX, source, "-std=c++20", problem=f"the devel base's {CXX[-1]} cannot compile C++20")
    if "clang" not in CXX[-1]:
        require(
            "GCC", version, "CMakeLists.txt", r"GNU.*\s+.*COMPILER_VERSION VERSION_LESS ([\d.]+)\)\s+message\(\s*FATAL"
        )


def cuda():
    source = 'int main() { printf("%d.%d", __CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__); }'
    problem = "nvcc does not work with the devel base's C++ compiler"
    version = probe(["nvcc"], source, "-std=c++20", "-ccbin", CXX[-1], suffix=".cu", problem=problem)
    require("CUDA", version, "cmake/public/cuda.cmake", r"CUDA_VERSION VERSION_LESS ([\d.]+)\)\s+message\(FATAL")


def cudnn():
    source = "#include <cudnn.h>\nint main() { return !cudnnGetVersion(); }"
    problem = "the devel base has no cuDNN with headers; use one that has, or take cudnn out of features"
    probe(["nvcc"], source, *folders("CUDNN_INCLUDE_DIR", "CUDNN_LIB_DIR"), "-lcudnn", problem=problem)


def nccl():
    source = """#include <nccl.h>
        int main() { int code; ncclGetVersion(&code); printf("%d.%d", NCCL_MAJOR, NCCL_MINOR); return 0; }"""
    problem = "the devel base has no NCCL with headers; use one that has, or take nccl out of features"
    version = probe(["nvcc"], source, *folders("NCCL_INCLUDE_DIR", "NCCL_LIB_DIR"), "-lnccl", problem=problem)
    pattern = r"static_assert\(\s*NCCL_VERSION_CODE >= NCCL_VERSION\((\d+), (\d+)"
    require("NCCL", version, "torch/csrc/distributed/c10d/NCCLUtils.hpp", pattern)


def lapack():
    source = '#include <cblas.h>\nextern "C" void dgesv_();\nint main() { printf("%p", (void*)dgesv_); }'
    probe(CXX, source, "-lopenblas", problem="the devel base has no OpenBLAS with LAPACK in it")


def main(wanted):
    features = {check.__name__: check for check in (cuda, cudnn, nccl, lapack)}
    if unknown := [name for name in wanted if name not in features]:
        sys.exit(f"error: features names {', '.join(unknown)}; choose from {', '.join(features)}")
    if "cuda" not in wanted and {"cudnn", "nccl"} & set(wanted):
        sys.exit("error: the features cudnn and nccl need the feature cuda")
    for check in (python, compiler, *(features[name] for name in features if name in wanted)):
        check()


if __name__ == "__main__":
    main(sys.argv[1].split())
