# A released torch from its wheel, with only the extensions compiled: minutes instead of hours.
#     nightly build -c configurations/prebuilt-torch.yml

name: prebuilt

sources:
  deepspeed:
    pypi: deepspeed

vars:
  # With no GPU to check on, a night stops before it compiles. no-gpu.yml has it tag untested images instead.
  allow-untested: false
  # nvcc 12.8 to 13.2.1 can make wrong kernels. The recipe mends NVIDIA's 13.2 images, and refuses the others.
  accept-nvcc-bug: false
  torch: 2.13.0
  # The toolkit must be the CUDA version that the wheel was built for. The wheel brings the run-time libraries.
  devel: nvidia/cuda:13.0.2-devel-ubuntu24.04
  runtime: nvidia/cuda:13.0.2-base-ubuntu24.04
  cuda-archs: 7.5 8.0 8.6 8.9 9.0a 10.0 12.0
  deepspeed-ops: cpu_adam fused_adam

variants:
  prebuilt:
    matrix:
      os: [ubuntu24.04]

lanes:
  gpu:
    gpus: all

images:
  nightly-torch:
    context: ../dockerfiles
    dockerfile: ../dockerfiles/prebuilt-torch/Dockerfile
    bases:
      runtime: ${{ vars.runtime }}
    args:
      TORCH_VERSION: ${{ vars.torch }}
      OTHER_WHEELS: numpy
    tags: ["${{ cell }}-${{ date }}-torch${{ vars.torch }}"]

  nightly-torch-extras:
    context: ../dockerfiles
    dockerfile: ../dockerfiles/torch-extras/Dockerfile
    bases:
      devel: ${{ vars.devel }}
    sources: [deepspeed]
    needs: [nightly-torch]
    args:
      CUDA_ARCHS: ${{ vars.cuda-archs }}
      ACCEPT_NVCC_BUG: ${{ vars.accept-nvcc-bug }}
      DEEPSPEED_OPS: ${{ vars.deepspeed-ops }}
    caches: [ccache]
    tags: ["${{ cell }}-${{ date }}-torch${{ vars.torch }}-deepspeed${{ sources.deepspeed.version }}"]
    moving-tags: ["${{ cell }}"]
    checks:
      load:
        run: python /checks/extras_load.py
        files: checks
        timeout: 10m
      cpu:
        run: python /checks/extras.py
        files: checks
        timeout: 10m
      gpu:
        files: checks
        lane: gpu
        allow-skip: ${{ vars.allow-untested }}
        timeout: 20m
        run: python /checks/extras_gpu.py
        after: [load]
