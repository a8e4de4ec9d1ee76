# Twelve of pytorch's own kernels, with the flags that its build gives them.
cmake_minimum_required(VERSION 3.27)
project(sample CUDA)

foreach(switch MKLDNN MKL NNPACK CUDNN ROCM MAGMA)
  set(AT_${switch}_ENABLED 0)
endforeach()
set(AT_PARALLEL_OPENMP 1)
set(AT_PARALLEL_NATIVE 0)
foreach(header aten/src/ATen/Config.h aten/src/ATen/cuda/CUDAConfig.h c10/macros/cmake_macros.h
        c10/cuda/impl/cuda_cmake_macros.h)
  configure_file(${PYTORCH}/${header}.in ${PYTORCH}/${header})
endforeach()

set(kernels AbsKernel ActivationGeluKernel AveragePool2d CompareEQKernel CrossKernel FillKernel Lerp LossCTC
    MaxUnpooling RangeFactories TriangularOps UpSampleBilinear2d)
list(TRANSFORM kernels REPLACE .+ ${PYTORCH}/aten/src/ATen/native/cuda/\\0.cu)
add_library(sample OBJECT ${kernels})
target_include_directories(sample PRIVATE ${PYTORCH} ${PYTORCH}/aten/src ${PYTORCH}/generated)
target_compile_definitions(sample PRIVATE AT_PER_OPERATOR_HEADERS TORCH_CUDA_BUILD_MAIN_LIB USE_CUDA
    __CUDA_NO_HALF_OPERATORS__ __CUDA_NO_HALF_CONVERSIONS__ __CUDA_NO_HALF2_OPERATORS__
    __CUDA_NO_BFLOAT16_CONVERSIONS__)
target_compile_options(sample PRIVATE -std=c++17 --expt-relaxed-constexpr --expt-extended-lambda -w -Xfatbin
    -compress-all)
