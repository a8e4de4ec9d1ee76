#!/bin/bash
# Refuses an nvcc that is known to make wrong kernels, which no check can be trusted to notice.
set -euo pipefail
source "$(dirname "$0")/env.sh"

version=$(nvcc_version)
dpkg --compare-versions "$version" ge 12.8 || exit 0
dpkg --compare-versions "$version" lt 13.2.86 || exit 0
bug="nvcc $version can miscompile a kernel whose threads diverge on two levels (NVIDIA's bug 6111901)"
[[ ${ACCEPT_NVCC_BUG:-false} == true ]] ||
    fail "$bug; use CUDA 13.2.2, or 13.3 and later, or set the var accept-nvcc-bug to true"
echo "note: $bug" >&2
