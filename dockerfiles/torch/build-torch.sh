#!/bin/bash
# The torch wheel in /wheels, and the system packages that go with it in /packages.
set -euo pipefail
source "$(dirname "$0")/../common/compile.sh"

# pytorch links whatever it finds, so each switch is set either way.
for feature in cuda cudnn nccl cusparselt cufile nvshmem cudss mpi; do
    switch=USE_${feature^^}
    if wanted "$feature"; then value=1; else value=0; fi
    [[ ${!switch:-$value} == "$value" ]] || fail "$switch is set to ${!switch}; unset it, and choose $feature in features"
    export "$switch=$value"
done
# These defaults give way to TORCH_ENV, and to the base's own environment.
export USE_SYSTEM_NCCL=${USE_SYSTEM_NCCL:-$USE_NCCL} BLAS=${BLAS:-OpenBLAS} BUILD_TEST=${BUILD_TEST:-0}
export SKBUILD_BUILD_DIR=build
# The attention kernels and those made of CUTLASS take up to 5 GiB each, where most files take under one.
heavy='flash_attn|mem_eff_attention|fbgemm_genai|mslk|(ScaledMM|GroupMM|AsyncMM|SparseSemiStructured\w*)\.cu'
export HEAVY_FILES=${HEAVY_FILES:-$heavy}

if wanted cuda; then
    use_cuda
    compression="-Xfatbin -compress-all"
    if [[ $(nvcc --help) == *--compress-mode* ]]; then compression+=" -compress-mode=size"; fi
    export TORCH_NVCC_FLAGS="$compression${TORCH_NVCC_FLAGS:+ $TORCH_NVCC_FLAGS}"
    for folder in $(package-folders.sh 'cusparseLt\.h|nvshmem\.h|cudss\.h'); do
        export CMAKE_INCLUDE_PATH=$folder${CMAKE_INCLUDE_PATH:+:$CMAKE_INCLUDE_PATH}
    done
    for folder in $(package-folders.sh 'lib[^/]*\.(so|a)'); do
        export CMAKE_LIBRARY_PATH=$folder${CMAKE_LIBRARY_PATH:+:$CMAKE_LIBRARY_PATH}
    done
fi
if wanted mpi; then
    # Link only libmpi, which every Open MPI has. HPC-X lacks the C++ bindings, and torch does not use them.
    export OMPI_LIBS=-lmpi CXXFLAGS="${CXXFLAGS:-} -DOMPI_SKIP_MPICXX"
fi
if [[ -d ${HPCX_UCC_DIR:-} ]]; then
    export USE_UCC=1 USE_SYSTEM_UCC=1 UCC_HOME=$HPCX_UCC_DIR UCX_HOME=$HPCX_UCX_DIR
fi

cd /src/pytorch
PYTORCH_BUILD_VERSION=$(version_at "${TORCH_COMMIT:?}")
export PYTORCH_BUILD_VERSION PYTORCH_BUILD_NUMBER=1
if [[ ! -e .git ]]; then
    # pytorch asks git for torch.version.git_version, and a bare HEAD is enough for the answer.
    git init --quiet --initial-branch main
    echo "$TORCH_COMMIT" >.git/HEAD
fi
python /recipe/torch/preflight.py "$FEATURES"
pip-install.sh pyproject.toml
if [[ ${SHARDS:-} ]]; then
    shard.py --run bash -c build_wheel
    exit
fi
build_wheel
pip-install.sh /wheels/torch-*.whl
/recipe/torch/add-kernels.sh /wheels/torch-*.whl
python /recipe/torch/require_features.py "$FEATURES"

mkdir /packages
linked-packages.sh /wheels/*.whl >/packages/linked.txt
# For an image with nvcc: the compiler, and the headers that torch's own headers include.
pinned-packages.sh '(cuda-(nvcc|crt|nvvm|cccl|cudart-dev)|libnvvm|libcu(blas|rand|solver|sparse)-dev)-[0-9-]+' \
    >/packages/nvcc.txt
