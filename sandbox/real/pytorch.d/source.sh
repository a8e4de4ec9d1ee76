#!/bin/bash
# Usage: source.sh PACKAGE [EDIT]...
# Unpacks one of Debian's source packages into /source, and runs those of the functions below on it.
set -euo pipefail

# Undoes what is only Debian's way of packaging pytorch.
as_a_wheel() {
    # Debian fixes the version, and installs the libraries where the loader looks anyway. A wheel can do neither.
    patch --reverse --strip 1 <debian/patches/2000-version.patch
    # shellcheck disable=SC2016
    sed --in-place 's/^set(CMAKE_INSTALL_RPATH "")/set(CMAKE_INSTALL_RPATH "${_rpath_portable_origin}")/' \
        cmake/Dependencies.cmake
    sed --in-place '/^option(HAVE_SOVERSION/s/ ON)/ OFF)/; /^set(CMAKE_VERBOSE_MAKEFILE ON)/d' CMakeLists.txt
    sed --in-place "s/, max_jobs, '-v'\]/, max_jobs]/" tools/setup_helpers/cmake.py
    # The generated header must come from the flatbuffers that it is compiled with.
    (cd torch/csrc/jit/serialization && flatc --cpp --gen-mutable --scoped-enums mobile_bytecode.fbs)
}

# pytorch 2.6 is older than CUDA 13, which has no nvToolsExt and fewer of cuFFT's errors.
for_cuda_13() {
    patch --reverse --strip 1 <debian/patches/2300-torch-cuda-no-use-nvtx3.patch
    sed --in-place --regexp-extended '/CUFFT_(INCOMPLETE_PARAMETER_LIST|PARSE_ERROR|LICENSE_ERROR)/d' \
        aten/src/ATen/native/cuda/CuFFTUtils.h
}

# These two take long to compile, and no check runs them.
without_cutlass_kernels() {
    sed --in-place '/^#define BUILD_ROWWISE_FP8_KERNEL/d' aten/src/ATen/native/cuda/RowwiseScaledMM.cu
    sed --in-place '/^#define BUILD_ASYNC_MM_KERNEL/d' torch/csrc/distributed/c10d/cuda/AsyncMM.cu
}

# pytorch puts these levels after any that it is given.
without_optimisation() {
    sed --in-place 's/>:-O2>)$/>:-O0>)/' cmake/public/utils.cmake
    sed --in-place 's/set(OPT_FLAG "-O3 ")/set(OPT_FLAG "-O0 ")/' cmake/Codegen.cmake
}

# Without tensorpipe, torch cannot import its own RPC.
without_rpc() {
    sed --in-place 's/return hasattr(torch._C, "_rpc_init")/return False/' torch/distributed/rpc/__init__.py
}

cd "$(mktemp --directory)"
apt-get source "$1"
mv "$1"-*/ /source
cd /source
for edit in "${@:2}"; do "$edit"; done
rm -rf .pc
