#!/bin/bash
# The torch wheel in /wheels, and the system packages that go with it in /packages.
set -euo pipefail
source "$(dirname "$0")/../common/compile.sh"

wanted() { if [[ " $FEATURES " == *" $1 "* ]]; then echo 1; else echo 0; fi; }

cd /src/pytorch
USE_CUDA=$(wanted cuda) USE_CUDNN=$(wanted cudnn) USE_NCCL=$(wanted nccl)
PYTORCH_BUILD_VERSION=$(version_at "${TORCH_COMMIT:?}")
export USE_CUDA USE_CUDNN USE_NCCL USE_SYSTEM_NCCL=$USE_NCCL PYTORCH_BUILD_VERSION PYTORCH_BUILD_NUMBER=1
export BLAS=OpenBLAS BUILD_TEST=0 USE_NVSHMEM=0 SKBUILD_BUILD_DIR=build
if ((USE_CUDA)); then
    use_cuda
    export TORCH_NVCC_FLAGS="-Xfatbin -compress-all"
    if [[ $(nvcc --help) == *--compress-mode* ]]; then TORCH_NVCC_FLAGS+=" -compress-mode=size"; fi
fi
if [[ -d ${HPCX_UCC_DIR:-} ]]; then
    export USE_UCC=1 USE_SYSTEM_UCC=1 UCC_HOME=$HPCX_UCC_DIR UCX_HOME=$HPCX_UCX_DIR
fi
python /recipe/torch/preflight.py "$FEATURES"
pip-install.sh pyproject.toml
build_wheel

# Out of the source tree, whose torch folder would be imported instead.
cd /
pip-install.sh /wheels/torch-*.whl
python /recipe/torch/require_features.py "$FEATURES"

mkdir /packages
linked-packages.sh /wheels/*.whl >/packages/linked.txt
# For an image with nvcc: the compiler, and the headers that torch's own headers include.
pinned-packages.sh '(cuda-(nvcc|crt|nvvm|cccl|cudart-dev)|libnvvm|libcu(blas|rand|solver|sparse)-dev)-[0-9-]+' \
    >/packages/nvcc.txt
