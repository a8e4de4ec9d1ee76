#!/bin/bash
# Usage: install-nccl.sh [VERSION]
# NCCL with its headers, which CUDA 13 images lack. With no version, it is the base's own, or else the one for its CUDA.
set -euo pipefail
source "$(dirname "$0")/env.sh"

wanted=${1:-}
version=$(installed_version libnccl2)
if [[ -n $wanted && $version != "$wanted"[-+]* ]]; then
    cuda=$(nvcc_version)
    version="$wanted*+cuda${cuda%%.*}.*[0-9]" # to apt, a star at the end makes all before it plain text
elif [[ -e ${NCCL_INCLUDE_DIR:-/usr/include}/nccl.h ]]; then
    exit 0
elif [[ -z $version ]]; then
    [[ -n ${CUDA_VERSION:-} ]] || fail "the devel base has no NCCL, and no CUDA_VERSION by which to choose one"
    version="2.*+cuda${CUDA_VERSION%.*}"
fi
apt-install.sh "libnccl2=$version" "libnccl-dev=$version" ||
    fail "apt cannot install NCCL $version; choose another in nccl-version, or \"\" for a devel base with its own headers"
