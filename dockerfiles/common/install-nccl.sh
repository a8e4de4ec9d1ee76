#!/bin/bash
# NCCL's headers, which CUDA 13 images lack, for the very NCCL that the base has. Without one, for the base's CUDA.
set -euo pipefail
source "$(dirname "$0")/env.sh"

[[ ! -e ${NCCL_INCLUDE_DIR:-/usr/include}/nccl.h ]] || exit 0
version=$(dpkg-query --show --showformat '${Version}' libnccl2 2>/dev/null || true)
if [[ -z $version ]]; then
    [[ -n ${CUDA_VERSION:-} ]] || fail "the devel base has no NCCL, and no CUDA_VERSION by which to choose one"
    version="2.*+cuda${CUDA_VERSION%.*}"
fi
apt-install.sh "libnccl2=$version" "libnccl-dev=$version" ||
    fail "apt cannot install libnccl-dev $version; use a devel base that has NCCL's headers"
