#!/bin/bash
# What the pytorch commit needs in order to build.
set -euo pipefail
source "$(dirname "$0")/../common/env.sh"

# CUDA 13 images have no NCCL headers, and without a system NCCL pytorch would clone its own.
if [[ " $FEATURES " == *" nccl "* && ! -e /usr/include/nccl.h ]]; then
    version=$(dpkg-query --show --showformat '${Version}' libnccl2 2>/dev/null || true)
    version=${version:-"2.*+cuda${CUDA_VERSION%.*}"}
    apt-install.sh "libnccl2=$version" "libnccl-dev=$version"
fi

# CMake 4 refuses the oldest submodules. torchvision and torchaudio build with setuptools.
pip-install.sh build 'cmake>=3.31,<4' ninja 'setuptools>=77' /src/pyproject.toml
