#!/bin/bash
# What any commit of pytorch, vision and audio needs in order to build.
set -euo pipefail
source "$(dirname "$0")/../common/env.sh"

# Without a system NCCL, pytorch would clone and compile its own.
if [[ " $FEATURES " == *" nccl "* ]]; then install-nccl.sh; fi

# CMake 4 refuses the oldest submodules. torchvision and torchaudio build with setuptools.
pip-install.sh build 'cmake>=3.31,<4' ninja 'setuptools>=77'
