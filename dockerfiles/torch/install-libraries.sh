#!/bin/bash
# Usage: install-libraries.sh [SYSTEM-PACKAGE]...
# Installs these packages, and then those that FEATURES needs and the base still lacks.
set -euo pipefail
source "$(dirname "$0")/../common/env.sh"

# Usage: from_nvidia FEATURE LIBRARY VERSION PART...
from_nvidia() {
    local feature=$1 library=$2 version=$3 cuda found part packages=()
    shift 3
    wanted "$feature" || return 0
    cuda=$(nvcc_version | cut --delimiter . --fields 1)
    found=$(installed_version "$library-cuda-$cuda")
    for part in "" "$@"; do packages+=("$library${part:+-$part}-cuda-$cuda=${found:-$version}"); done
    apt-install.sh "${packages[@]}" ||
        fail "apt cannot install ${packages[*]}; name other versions in torch-packages, or take $feature out of features"
}

apt-install.sh "$@"
# Without a system NCCL, pytorch would clone and compile its own.
if wanted nccl; then
    if [[ " $*" == *" libnccl"* ]]; then install-nccl.sh; else install-nccl.sh "${NCCL_WANTED:-}"; fi
fi
if wanted mpi && ! command -v mpicxx >/dev/null; then apt-install.sh libopenmpi-dev; fi
# The first two are the versions of the official wheels.
from_nvidia cusparselt libcusparselt0 '0.8.1*' dev
from_nvidia nvshmem libnvshmem3 '3.8.0*' dev static
from_nvidia cudss libcudss0 '0.7*' dev
