# Tonight's official wheels of torch, with only your extensions compiled: minutes instead of hours.
#     extends: wheels

x-wheel: &wheel
  index: ${{ case(vars.torch != '', vars.release-index, vars.nightly-index) }}
  pre: true
  wheel:
    python: ${{ vars.python }}
    platform: manylinux_2_28_x86_64

sources:
  # These four are chosen together: the newest torch for which the others have a wheel that fits.
  torch: { <<: *wheel, pypi: torch, version: "${{ vars.torch }}" }
  triton: { <<: *wheel, pypi: triton }
  torchvision: { <<: *wheel, pypi: torchvision }
  torchaudio: { <<: *wheel, pypi: torchaudio }
  deepspeed:
    pypi: deepspeed

vars:
  # With no GPU to check on, a night stops before it compiles. The recipe `no-gpu` has it tag untested images instead.
  allow-untested: false
  # nvcc 12.8 to 13.2.1 can make wrong kernels. The recipe mends NVIDIA's 13.2 images, and refuses the others.
  accept-nvcc-bug: false
  # A release such as 2.16.0, in place of tonight's torch.
  torch: ""
  release-index: https://download.pytorch.org/whl/${{ matrix.cuda }}
  nightly-index: https://download.pytorch.org/whl/nightly/${{ matrix.cuda }}
  # The Python of the base images.
  python: "3.12"
  # The toolkit must be the CUDA version that the wheels were built for. They bring the run-time libraries.
  # A channel that is newer than this list gets its CUDA's first release.
  toolkit: >-
    ${{ fromJSON('{"cu130": "13.0.2", "cu132": "13.2.1", "cu134": "13.4.2"}')[matrix.cuda]
    || format('{0}.0', replace(replace(matrix.cuda, 'cu12', '12.'), 'cu13', '13.')) }}
  devel: nvidia/cuda:${{ vars.toolkit }}-devel-ubuntu24.04
  runtime: nvidia/cuda:${{ vars.toolkit }}-base-ubuntu24.04
  cuda-archs: 7.5 8.0 8.6 8.9 9.0a 10.0 12.0
  # More for the image, from pip's own index.
  python-tools: numpy pytest
  deepspeed-ops: cpu_adam fused_adam

variants:
  wheels:
    matrix:
      # The channels that upstream builds each night are cu132 and cu134.
      cuda: [cu132]

lanes:
  gpu:
    gpus: all

images:
  nightly-torch:
    context: ../dockerfiles
    dockerfile: ../dockerfiles/wheels/Dockerfile
    bases:
      runtime: ${{ vars.runtime }}
    sources: [torch, triton, torchvision, torchaudio]
    args:
      OTHER_WHEELS: ${{ vars.python-tools }}
    tags: ["${{ cell }}-${{ date }}"]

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
    tags: ["${{ cell }}-${{ date }}"]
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
        run: python /checks/extras_gpu.py
        files: checks
        lane: gpu
        allow-skip: ${{ vars.allow-untested }}
        timeout: 20m
        after: [load]
