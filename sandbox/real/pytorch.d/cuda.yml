# Debian's pytorch with CUDA, cuDNN and NCCL for the H100, and its vision and audio. Read after small.yml.

vars:
  features: cuda cudnn nccl lapack
  cuda-archs: 9.0a
  # The base is made of NVIDIA's wheels: CUDA 13.0, and an NCCL that apt does not know.
  accept-nvcc-bug: true
  nccl-version: ""
  torch-packages: >-
    libcpp-httplib-dev libcpuinfo-dev libeigen3-dev libflatbuffers-dev libfmt-dev libfp16-dev libfxdiv-dev libnuma-dev
    libonnx-dev libprotobuf-dev libprotoc-dev libpsimd-dev libpthreadpool-dev libsleef-dev nlohmann-json3-dev
    protobuf-compiler pybind11-dev libcutlass-dev
  # The submodules of gloo, tensorpipe and the attention kernels are not in Debian's source. The rest saves hours.
  torch-env: >-
    USE_SYSTEM_LIBS=ON ONNX_NAMESPACE=onnx USE_SYSTEM_NVTX=1 CMAKE_INCLUDE_PATH=/usr/local/cuda/include
    USE_FBGEMM=0 USE_ITT=0 USE_KINETO=0 USE_MKLDNN=0 USE_NNPACK=0 USE_PYTORCH_QNNPACK=0 USE_XNNPACK=0
    USE_DISTRIBUTED=1 USE_GLOO=0 USE_TENSORPIPE=0 USE_FLASH_ATTENTION=0 USE_MEM_EFF_ATTENTION=0 USE_MAGMA=0
    CMAKE_DISABLE_FIND_PACKAGE_AVX=ON
    CMAKE_CXX_FLAGS_RELEASE="-O0 -DNDEBUG"
    CMAKE_CUDA_FLAGS_RELEASE="-O0 -DNDEBUG --Ofast-compile=mid -static-global-template-stub=false"
    CXXFLAGS="-I/usr -w --param=ggc-min-heapsize=2000000"
    LDFLAGS="-s -Wl,--no-as-needed -lsleef"
  # This torch's headers and CMake files need those of Debian's libraries.
  vision-packages: ${{ vars.torch-packages }}
  audio-packages: ${{ vars.torch-packages }}
  vision-pins: setuptools<82
  audio-env: BUILD_SOX=0 USE_FFMPEG=0
  triton-release: ==3.2.0
  python: "3.13"

variants:
  base:
    cell: cuda13.0-${{ matrix.os }}
    vars:
      tag: cuda13.0-${{ date }}-${{ matrix.os }}-${{ vars.version-string }}

sources: { deepspeed: null, apex: null, xformers: null }

images:
  nightly-torch-extras: null
  nightly-torch:
    benchmarks: null
