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


def probe(compiler, source, *flags, problem, suffix=".cpp", run=True):
    """Compile, link and run a small program, and return what it prints."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"probe{suffix}").write_text(f"#include <cstdio>\n{source}\n")
        commands = [[*compiler, f"probe{suffix}", *flags, "-o", "probe"]]
        if run:
            commands.append(["./probe"])
        for command in commands:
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


def link_with_nvcc(feature, source, *flags):
    """Probe one of the libraries that CMake finds by its search paths. Running it would need a driver."""
    for flag, name in (("-I", "CMAKE_INCLUDE_PATH"), ("-L", "CMAKE_LIBRARY_PATH")):
        flags += tuple(flag + folder for folder in os.environ.get(name, "").split(":") if folder)
    problem = f"{feature} does not compile and link in the devel base; mend that, or take {feature} out of features"
    probe(["nvcc"], source, *flags, problem=problem, suffix=".cu", run=False)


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
        int main() { int code; ncclGetVersion(&code); printf("%d.%d.%d", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH); }"""
    problem = "the devel base has no NCCL with headers; use one that has, or take nccl out of features"
    version = probe(["nvcc"], source, *folders("NCCL_INCLUDE_DIR", "NCCL_LIB_DIR"), "-lnccl", problem=problem)
    # torch fixes its NCCL features when it is compiled, so a newer NCCL in the image would not add them.
    wanted = os.environ.get("NCCL_WANTED", "").partition("-")[0]
    if wanted and not f"{version}.".startswith(f"{wanted}."):
        sys.exit(f"error: nccl-version is {wanted}, but the devel base or torch-packages gives torch NCCL {version}")
    pattern = r"static_assert\(\s*NCCL_VERSION_CODE >= NCCL_VERSION\((\d+), (\d+)"
    require("NCCL", version, "torch/csrc/distributed/c10d/NCCLUtils.hpp", pattern)


def cusparselt():
    link_with_nvcc("cusparselt", "#include <cusparseLt.h>\nint main() { return cusparseLtInit(0); }", "-lcusparseLt")


def cufile():
    link_with_nvcc("cufile", "#include <cufile.h>\nint main() { return cuFileDriverOpen().err; }", "-lcufile")


def cudss():
    link_with_nvcc("cudss", "#include <cudss.h>\nint main() { return cudssCreate(0); }", "-lcudss")


def nvshmem():
    # Its device code is linked into torch's, which fails if a newer toolkit made it.
    source = """#include <nvshmem.h>
        __global__ void kernel(int* out) { *out = nvshmem_my_pe(); }
        int main() { nvshmem_finalize(); }"""
    link_with_nvcc("nvshmem", source, "-rdc=true", "-arch=sm_90", "-lnvshmem_host", "-lnvshmem_device")


def mpi():
    source = "#include <mpi.h>\nint main() { int done; return MPI_Initialized(&done); }"
    problem = "the devel base's mpicxx does not work; mend that, or take mpi out of features"
    probe(["mpicxx"], source, "-DOMPI_SKIP_MPICXX", problem=problem)


def lapack():
    if os.environ.get("BLAS", "OpenBLAS") != "OpenBLAS":
        return  # the user's own choice, which only pytorch knows how to find
    source = '#include <cblas.h>\nextern "C" void dgesv_();\nint main() { printf("%p", (void*)dgesv_); }'
    probe(CXX, source, "-lopenblas", problem="the devel base has no OpenBLAS with LAPACK in it")


def main(wanted):
    sys.stdout = sys.stderr  # in one stream, an error stays the last line, which is taken for the cause
    on_cuda = (cudnn, nccl, cusparselt, cufile, nvshmem, cudss)
    features = {check.__name__: check for check in (cuda, *on_cuda, mpi, lapack)}
    unknown = [name for name in wanted if name not in features]
    if unknown:
        sys.exit(f"error: features names {', '.join(unknown)}; choose from {', '.join(features)}")
    lacking = [check.__name__ for check in on_cuda if check.__name__ in wanted and "cuda" not in wanted]
    if lacking:
        sys.exit(f"error: features names {', '.join(lacking)}, which would need the feature cuda")
    for check in (python, compiler, *(features[name] for name in features if name in wanted)):
        check()


if __name__ == "__main__":
    main(sys.argv[1].split())
