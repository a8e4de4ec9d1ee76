# shellcheck shell=bash
# Sourced by the scripts that compile.
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

MAX_JOBS=${MAX_JOBS:-$(jobs.sh "${GIB_PER_JOB:?}")}
export MAX_JOBS CMAKE_BUILD_PARALLEL_LEVEL=$MAX_JOBS
echo "compiling with $MAX_JOBS jobs"

# A compiler that was installed again has a new mtime, and the sources are always freshly written.
export CCACHE_DIR=/ccache CCACHE_MAXSIZE=20G CCACHE_COMPILERCHECK=content
export CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime
export CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
if [[ -s /run/secrets/ccache-remote ]]; then
    CCACHE_REMOTE_STORAGE=$(</run/secrets/ccache-remote)
    export CCACHE_REMOTE_STORAGE
fi

use_cuda() {
    if ! command -v nvcc >/dev/null; then
        echo "error: the devel base has no nvcc on its PATH" >&2
        return 1
    fi
    # Never NVCC_APPEND_FLAGS: ccache does not see it, and would hand back objects for the old list.
    TORCH_CUDA_ARCH_LIST=$(nvcc --list-gpu-code | cuda-archs.sh "${CUDA_ARCHS:?}")
    export TORCH_CUDA_ARCH_LIST FORCE_CUDA=1
    export PYTORCH_NVCC="ccache nvcc" TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES=1
    echo "compiling for $TORCH_CUDA_ARCH_LIST"
}

# setuptools has no launcher setting, so ccache stands in for the compilers.
use_ccache_for_extensions() {
    export PATH=/usr/lib/ccache:$PATH TORCH_NO_COMPILER_WRAPPER=1
}

# Usage: version_at COMMIT, in a checkout with a version.txt.
version_at() {
    echo "$(tr -d '[:space:]' <version.txt)+git${1:0:8}"
}

# An isolated build would use a new folder every time, and ccache would miss.
build_wheel() {
    python -m build --wheel --no-isolation --skip-dependency-check --outdir /wheels
}
