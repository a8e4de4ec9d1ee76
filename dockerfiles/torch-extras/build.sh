#!/bin/bash
# Usage: build.sh NAME [COMMIT]
# Builds the extension in /src/NAME into /wheels/NAME. One that has no function here needs no settings of ours.
# /marked gets the same wheel for use outside the image: see mark_wheel.py.
set -euo pipefail
name=$1 commit=${2:-}
source "$(dirname "$0")/../common/compile.sh"
wheels=/wheels/$name

# Usage: build [OPTION-OF-MARK_WHEEL.PY]
build() {
    local built
    built=$(mktemp --directory)
    build_wheel "$built" || fail "$name did not build"
    python "$(dirname "$0")/mark_wheel.py" --commit "$commit" "$@" "$built"/*.whl /marked
    mkdir --parents "$wheels"
    mv "$built"/*.whl "$wheels"
}

need_cuda() { [[ $accelerator == cuda ]] || fail "$name needs nvcc, which the devel base lacks"; }

build_deepspeed() {
    pip-install.sh requirements/requirements.txt
    # It picks its vector code by the builder's processor and has no switch for it. launcher.py mends -march.
    sed -i 's/-D__AVX512__/-D__AVX256__/; s/-D__SVE__/-D__NEON__/' op_builder/builder.py
    local op
    : "${DEEPSPEED_OPS=cpu_adam fused_adam async_io}"
    for op in $DEEPSPEED_OPS; do
        op=${op/async_io/aio}
        export "DS_BUILD_${op^^}=1"
    done
    # Older releases cannot parse an architecture like 9.0a, and no op needs one.
    if [[ $accelerator == cuda ]]; then TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST//a/}; fi
    # Left to guess on a builder without a GPU, it records "cpu" and later ignores its own ops. Without ninja it uses
    # one core and no ccache. Its own number of nvcc threads follows the builder, and ccache would miss on another.
    export DS_ACCELERATOR=$accelerator DS_ENABLE_NINJA=1 DS_NVCC_THREADS=2

    # It skips an op that it cannot build without an error, and says so in a file before it compiles anything.
    python setup.py --quiet egg_info --egg-base "$(mktemp --directory)"
    for op in $DEEPSPEED_OPS; do
        grep --quiet --extended-regexp "'$op': (1|True)" deepspeed/git_version_info_installed.py ||
            fail "DeepSpeed would be built without the op $op; take it out of deepspeed-ops"
    done
    build
    # At run time too, it takes async_io for unusable unless it finds the headers.
    echo libaio-dev >"$wheels/system-packages.txt"
}

build_apex() {
    need_cuda
    local extension
    for extension in cpp_ext cuda_ext ${APEX_EXTENSIONS:-}; do
        grep --quiet --word-regexp "APEX_${extension^^}" setup.py ||
            fail "Apex has no extension $extension; take it out of apex-extensions"
        export "APEX_${extension^^}=1"
    done
    APEX_PARALLEL_BUILD=$MAX_JOBS build
}

build_xformers() {
    need_cuda
    # Older releases would compile a copy of flash-attention, which torch already has.
    XFORMERS_DISABLE_FLASH_ATTN=1 XFORMERS_BUILD_TYPE=Release build
}

build_flash-attention() {
    need_cuda
    # Unless forced, it fetches a wheel that was built for another torch. Each nvcc thread takes as much as a job.
    FLASH_ATTENTION_FORCE_BUILD=TRUE NVCC_THREADS=1 build
}

build_transformer-engine() {
    need_cuda
    # Only the binding to torch is compiled. The core does not depend on torch, and comes as NVIDIA built it.
    local version cuda core
    version=$(<build_tools/VERSION.txt)
    cuda=$(python -c 'import torch; print(torch.version.cuda.partition(".")[0])')
    pip download --no-deps --dest "$wheels" "transformer-engine==$version" "transformer-engine-cu$cuda==$version"
    core=$(mktemp --directory)
    python -m zipfile --extract "$wheels"/transformer_engine_cu*.whl "$core"
    if find "$core" -name libtransformer_engine.so -exec ldd -r {} + 2>&1 | grep 'undefined symbol: cublas'; then
        fail "TransformerEngine $version needs a newer cuBLAS than the devel base's; give its source an older version"
    fi
    rm -r "$core"
    # It refuses to load unless all its parts have the very same version.
    NVTE_PYTORCH_FORCE_BUILD=TRUE NVTE_NO_LOCAL_VERSION=1 build --same-version
    # It opens cuDNN as libcudnn.so, a link that only the package with the headers has.
    pinned-packages.sh 'libcudnn[0-9]+-dev-cuda-[0-9]+' >"$wheels/system-packages.txt"
}

# Many a setup.py imports these without declaring them.
pip-install.sh build ninja packaging psutil 'setuptools>=77' wheel
use_launcher
accelerator=cpu
if command -v nvcc >/dev/null; then
    accelerator=cuda
    use_cuda
fi

cd "/src/$name/${SUBDIRECTORY:-}"
if [[ -f pyproject.toml ]]; then pip-install.sh pyproject.toml; fi
if declare -F "build_$name" >/dev/null; then "build_$name"; else build; fi
linked-packages.sh "$wheels"/*.whl >>"$wheels/system-packages.txt"
