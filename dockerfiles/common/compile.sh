# shellcheck shell=bash
# Sourced by the scripts that compile.
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

# GIB_PER_JOB is the memory of a usual compile. memory.py gives the files in HEAVY_FILES more, out of GIB_IN_ALL.
GIB_PER_JOB=${GIB_PER_JOB:-2}
room=$(jobs.sh "$GIB_PER_JOB")
MAX_JOBS=${MAX_JOBS:-${room% *}} GIB_IN_ALL=${room#* }
COMPILE_SCRATCH=$(mktemp --directory)
export MAX_JOBS CMAKE_BUILD_PARALLEL_LEVEL=$MAX_JOBS GIB_PER_JOB GIB_IN_ALL
export COMPILE_SCRATCH MEMORY_LOCKS=$COMPILE_SCRATCH/memory
echo "compiling with $MAX_JOBS jobs in $GIB_IN_ALL GiB"

# A compiler that was installed again has a new mtime, and the sources are always freshly written.
export CCACHE_DIR=/ccache CCACHE_COMPILERCHECK=content
# This is caches.ccache.max-size, in bytes.
size=$(cat /run/secrets/nightly-max-size-ccache 2>/dev/null || echo 20000000000)
export CCACHE_MAXSIZE=$((size / 1000000 + 1))M
export CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime,locale
# The direct and depend modes miss a new header that hides an old one. The script `ccache` turns the first on where
# direct.sh makes it exact. A base with MPI adds -pthread, which changes no object.
export CCACHE_NODIRECT=1 CCACHE_NODEPEND=1 CCACHE_IGNOREOPTIONS=-pthread
cc -O1 -shared -fPIC -o "$COMPILE_SCRATCH/lookups.so" "$(dirname "${BASH_SOURCE[0]}")/lookups.c" -ldl
# Entries without this namespace may hold stale CUDA code. Change it whenever stored entries cannot be trusted.
export CCACHE_NAMESPACE=2
# This is the script beside this one, which adds what ccache cannot see of nvcc.
export CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
if [[ -s /run/secrets/ccache-remote ]]; then
    CCACHE_REMOTE_STORAGE=$(</run/secrets/ccache-remote)
    export CCACHE_REMOTE_STORAGE
fi
if [[ -s /run/secrets/sccache ]]; then
    # With SCCACHE_CONF set, the script `ccache` hands every compile to sccache.
    command -v sccache >/dev/null || pip install --quiet --target "$COMPILE_SCRATCH" 'sccache>=0.10'
    export PATH=$PATH:$COMPILE_SCRATCH/bin SCCACHE_CONF=/run/secrets/sccache SCCACHE_IDLE_TIMEOUT=0
    export SCCACHE_SERVER_UDS=$COMPILE_SCRATCH/socket # builds side by side may share a network
    if [[ -s /run/secrets/aws-credentials ]]; then export AWS_SHARED_CREDENTIALS_FILE=/run/secrets/aws-credentials; fi
    sccache --start-server || fail "sccache cannot start; see its words above, and the secret sccache"
    trap 'sccache --stop-server' EXIT # which prints its hits
fi

use_cuda() {
    check-nvcc.sh
    TORCH_CUDA_ARCH_LIST=$(nvcc --list-gpu-code | cuda-archs.sh "${CUDA_ARCHS:?}")
    export TORCH_CUDA_ARCH_LIST FORCE_CUDA=1
    echo "compiling for $TORCH_CUDA_ARCH_LIST"
}

# setuptools has no launcher setting, so launcher.py stands in for the compilers, also for a base's own CC and CXX.
use_launcher() {
    local name compiler torch
    LAUNCHER_SHIMS=$(mktemp --directory)
    for name in cc c++ {,"$(uname -m)-linux-gnu-"}{gcc,g++}; do
        if [[ $name == *++ ]]; then compiler=${CXX:-g++}; else compiler=${CC:-gcc}; fi
        printf '#!/bin/sh\nexec launcher.py %s "$@"\n' "$compiler" >"$LAUNCHER_SHIMS/$name"
        chmod +x "$LAUNCHER_SHIMS/$name"
    done
    export PYTORCH_NVCC="launcher.py nvcc${CXX:+ -ccbin $CXX}"
    unset CC CXX

    torch=$(python -c 'import importlib.util; print(importlib.util.find_spec("torch").submodule_search_locations[0])')
    LAUNCHER_STANDARD=$(grep --max-count 1 --only-matching -- '-std=c++[0-9][0-9]' "$torch/utils/cpp_extension.py")
    # The extras of one cell compile side by side. They have the same torch, and so share one cell's memory.
    mkdir --parents /slots
    MEMORY_LOCKS=/slots/$(cat "$torch"-*.dist-info/RECORD | md5sum | cut --characters 1-12).memory
    export LAUNCHER_SHIMS LAUNCHER_STANDARD PATH=$LAUNCHER_SHIMS:$PATH
    export TORCH_NO_COMPILER_WRAPPER=1 TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES=1
}

# Usage: version_at COMMIT, in a checkout with a version.txt.
version_at() {
    echo "$(tr -d '[:space:]' <version.txt)+git${1:0:8}"
}

# Usage: build_wheel [FOLDER]
# An isolated build would use a new folder every time, and ccache would miss.
build_wheel() {
    python -m build --wheel --no-isolation --skip-dependency-check --outdir "${1:-/wheels}"
}
export -f build_wheel
