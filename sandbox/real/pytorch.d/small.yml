# The smallest pytorch that Debian's source gives: no CUDA, and Debian's libraries for the submodules.

vars:
  features: lapack
  # torch.compile needs the header of sleef, which only the submodule would have put in the wheel.
  system-tools: libsleef-dev
  python-tools: numpy
  torch-packages: >-
    libcpp-httplib-dev libcpuinfo-dev libeigen3-dev libflatbuffers-dev libfmt-dev libfp16-dev libfxdiv-dev libnuma-dev
    libonnx-dev libprotobuf-dev libprotoc-dev libpsimd-dev libpthreadpool-dev libsleef-dev nlohmann-json3-dev
    protobuf-compiler pybind11-dev
  # It also needs sleef's symbols, which the submodule would have put in libtorch; LDFLAGS has torch load them for all.
  # With the larger heap GCC collects less garbage, and is a tenth faster.
  torch-env: >-
    USE_SYSTEM_LIBS=ON ONNX_NAMESPACE=onnx
    USE_DISTRIBUTED=0 USE_FBGEMM=0 USE_ITT=0 USE_KINETO=0 USE_MKLDNN=0 USE_NNPACK=0 USE_PYTORCH_QNNPACK=0 USE_XNNPACK=0
    CMAKE_DISABLE_FIND_PACKAGE_AVX=ON
    CMAKE_CXX_FLAGS_RELEASE="-O0 -DNDEBUG"
    CXXFLAGS="-I/usr -w --param=ggc-min-heapsize=2000000"
    LDFLAGS="-Wl,--no-as-needed -lsleef"

variants:
  base:
    matrix: { os: [debian13] }
    cell: cpu-${{ matrix.os }}
    vars:
      tag: cpu-${{ date }}-${{ matrix.os }}-${{ vars.version-string }}
  nccl: null

images:
  nightly-torch:
    checks:
      gpu: null
