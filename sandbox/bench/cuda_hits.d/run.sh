#!/bin/bash
# Usage: run.sh PYTORCH-SOURCE
# Compiles real CUDA files with the recipe's settings, cold and then warm.
# It needs a whole CUDA toolkit, ccache, CMake, ninja, and a Python with PyYAML and typing_extensions.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
CUDA_ARCHS="7.5 8.0 8.6 8.9 9.0a 10.0 12.0"
source "$here/../../../dockerfiles/common/compile.sh"
use_cuda

work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
export CCACHE_DIR=$work/ccache
cp --recursive "$1"/{aten,c10,torchgen} "$work"
cd "$work"
python3 -m torchgen.gen --per-operator-headers --source-path aten/src/ATen --install-dir generated/ATen
# From 7.5;12.0+PTX to CMake's 75-real;120.
architectures=$(sed --regexp-extended 's/\.//g; s/(;|$)/-real\1/g; s/\+PTX-real//' <<<"$TORCH_CUDA_ARCH_LIST")

# Usage: compile NAME HITS
compile() {
    rm -rf build
    cmake -S "$here" -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DPYTORCH="$work" \
        -DCMAKE_CUDA_ARCHITECTURES="$architectures" >/dev/null
    ccache --zero-stats >/dev/null
    TIMEFORMAT="$1: %0R s, and %0U + %0S core-seconds"
    time ninja -C build -j "$MAX_JOBS" -k 0 --quiet
    ccache --print-stats | grep --line-regexp "direct_cache_hit.$2" || fail "$1 should have had $2 hits"
    find build -name '*.cu.o' | sort | xargs md5sum >"$1.sums"
}

compile cold 0
compile warm 12
cmp cold.sums warm.sums
