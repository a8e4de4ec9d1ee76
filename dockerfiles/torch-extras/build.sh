#!/bin/bash
# Builds a wheel of every extra whose source is there.
set -euo pipefail
source "$(dirname "$0")/../common/compile.sh"

build_deepspeed() {
    pip-install.sh requirements/requirements.txt
    # DeepSpeed tunes for the builder's CPU and has no switch for it. AVX2 runs on every x86 GPU server.
    local baseline=armv8-a op
    if [[ $(uname -m) == x86_64 ]]; then baseline=x86-64-v3; fi
    sed -i "s/-march=native/-march=$baseline/; s/-D__AVX512__/-D__AVX256__/; s/-D__SVE__/-D__NEON__/" op_builder/builder.py
    for op in $DEEPSPEED_OPS; do
        op=${op/async_io/aio}
        export "DS_BUILD_${op^^}=1"
    done
    # It cannot parse an architecture like 9.0a.
    if [[ $accelerator == cuda ]]; then TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST//a/}; fi
    # Left to guess on a builder without a GPU, it records "cpu" and later ignores its own ops.
    DS_ACCELERATOR=$accelerator build_wheel

    # An op that it cannot build is skipped without an error.
    for op in $DEEPSPEED_OPS; do
        if ! grep --quiet --extended-regexp "'$op': (1|True)" deepspeed/git_version_info_installed.py; then
            echo "error: DeepSpeed was built without the op $op" >&2
            return 1
        fi
    done
}

build_apex() {
    APEX_CPP_EXT=1 APEX_CUDA_EXT=$([[ $accelerator == cuda ]] && echo 1 || echo 0) build_wheel
}

build_xformers() {
    # Releases before 0.0.36 would compile a copy of flash-attention, which torch already has.
    XFORMERS_DISABLE_FLASH_ATTN=1 build_wheel
}

pip-install.sh build ninja 'setuptools>=77'
use_ccache_for_extensions
accelerator=cpu
if command -v nvcc >/dev/null; then
    accelerator=cuda
    use_cuda
fi

for extra in deepspeed apex xformers; do
    [[ -n $(ls -A "/src/$extra") ]] || continue
    (
        cd "/src/$extra"
        if [[ -f pyproject.toml ]]; then pip-install.sh pyproject.toml; fi
        "build_$extra"
    )
done

if [[ ! -d /wheels ]]; then
    echo "error: no extra is selected; list deepspeed, apex or xformers in the image's sources" >&2
    exit 1
fi
