# PyTorch from the heads of its repositories.
#     extends: source

sources:
  pytorch:
    git: https://github.com/pytorch/pytorch
    version-file: version.txt
  triton:
    git: https://github.com/triton-lang/triton
    pinned-by: { source: pytorch, file: .ci/docker/ci_commit_pins/triton.txt }
  torchvision:
    git: https://github.com/pytorch/vision
    version-file: version.txt
  torchaudio:
    git: https://github.com/pytorch/audio
    version-file: version.txt
  deepspeed:
    pypi: deepspeed
  apex:
    git: https://github.com/NVIDIA/apex
  xformers:
    pypi: xformers
    # Later releases take their attention from mslk, of which the index has only an empty placeholder.
    version: <0.0.36

vars:
  # With no GPU to check on, a night stops before it compiles. The recipe `no-gpu` has it tag untested images instead.
  allow-untested: false
  version-string: torch${{ sources.pytorch.version }}-vision${{ sources.torchvision.version }}-audio${{ sources.torchaudio.version }}
  # What torch must be built with. The build fails if one is left out.
  features: cuda cudnn nccl cusparselt cufile nvshmem mpi lapack
  # The NCCL that torch is compiled against, which decides the features that it can use. "" is the devel base's own.
  nccl-version: 2.31.2-1
  # nvcc 12.8 to 13.2.1 can make wrong kernels. The recipe mends NVIDIA's 13.2 images, and refuses the others.
  accept-nvcc-bug: false
  # More for each build: packages from apt, environment variables quoted as in a shell, and pip's pins of build tools.
  torch-packages: ""
  torch-env: ""
  vision-packages: ""
  vision-env: ""
  vision-pins: ""
  audio-packages: ""
  audio-env: ""
  audio-pins: ""
  triton-packages: ""
  triton-env: ""
  triton-pins: ""
  # Each cell compiles for those that its toolkit knows.
  cuda-archs: 7.5 8.0 8.6 8.9 9.0a 10.0 12.0
  deepspeed-ops: >-
    async_io cpu_adagrad cpu_adam cpu_lion fused_adam fused_lamb fused_lion quantizer random_ltd spatial_inference
    transformer transformer_inference
  apex-extensions: distributed_adam distributed_lamb fast_layer_norm focal_loss index_mul_2d xentropy
  # NCCL needs the verbs for InfiniBand, and some of torch's CUDA graph calls need the bindings.
  system-tools: curl git ibverbs-providers openssh-client rsync tini
  python-tools: cuda-bindings==13.* pytest uv
  # Whether the images can compile CUDA.
  nvcc: false
  # What the check cpu expects. triton has no file with its version.
  triton-version: "*+git${{ sources.triton.commit }}"
  # Only the OS and its Python matter to triton. With the CUDA version fixed, all cells of an OS share one build.
  triton-base: nvidia/cuda:13.2.1-base-${{ matrix.os }}

variants:
  base:
    matrix: torch-base.yml
    cell: base-cuda${{ matrix.cuda }}-${{ matrix.os }}
    vars:
      devel: nvidia/cuda:${{ matrix.cuda }}-cudnn-devel-${{ matrix.os }}
      # Where the wheels of torch, torchvision and torchaudio are compiled.
      wheel-devel: ${{ vars.devel }}
      runtime: nvidia/cuda:${{ matrix.cuda }}-base-${{ matrix.os }}
      tag: base-${{ date }}-cuda${{ matrix.cuda }}-${{ matrix.os }}-${{ vars.version-string }}
  nccl:
    matrix: torch-nccl.yml
    cell: nccl-cuda${{ matrix.cuda }}-${{ matrix.os }}
    vars:
      devel: ghcr.io/coreweave/nccl-tests:${{ matrix.cuda }}-devel-${{ matrix.os }}-nccl${{ matrix.nccl }}-${{ matrix.nccl-tests-hash }}
      # As in the base variant, so that both share their wheels if they have one NCCL. Those load the image's MPI.
      wheel-devel: nvidia/cuda:${{ matrix.cuda }}-cudnn-devel-${{ matrix.os }}
      nccl-version: ${{ matrix.nccl }}
      runtime: ${{ vars.devel }}
      tag: nccl-${{ date }}-cuda${{ matrix.cuda }}-${{ matrix.os }}-nccl${{ matrix.nccl }}-${{ vars.version-string }}

lanes:
  gpu:
    gpus: all

caches:
  ccache:
    # Most of pytorch's files have no CUDA in them, and so compile alike in all cells of an OS.
    key: ${{ matrix.os }}
    max-size: 20GB
  # LLVM and NVIDIA's tools, which triton fetches as it builds.
  triton-downloads:
    key: ${{ matrix.os }}
    max-size: 20GB

x-on-gpu: &on-gpu
  files: checks
  lane: gpu
  allow-skip: ${{ vars.allow-untested }}
  timeout: 20m
  caches: [triton, inductor]
  env:
    FEATURES: ${{ vars.features }}
    TRITON_CACHE_DIR: /cache/triton
    TORCHINDUCTOR_CACHE_DIR: /cache/inductor

images:
  nightly-triton:
    context: ../dockerfiles
    dockerfile: ../dockerfiles/triton/Dockerfile
    bases:
      os: ${{ vars.triton-base }}
    sources: [triton]
    args:
      TRITON_COMMIT: ${{ sources.triton.commit }}
      TRITON_PACKAGES: ${{ vars.triton-packages }}
      TRITON_ENV: ${{ vars.triton-env }}
      TRITON_PINS: ${{ vars.triton-pins }}
    caches: [ccache, triton-downloads]
    shards: { target: compile-shard, count: 4 }
    tags: ["${{ date }}-${{ matrix.os }}-${{ sources.triton.short }}"]
    moving-tags: ["${{ matrix.os }}"]

  # The two images of wheels have no moving tags, because only nightly-torch's checks show that the wheels work.
  nightly-torch-wheel:
    context: ../dockerfiles
    dockerfile: ../dockerfiles/torch/Dockerfile
    target: torch-wheel
    bases:
      devel: ${{ vars.wheel-devel }}
    sources: [pytorch]
    args:
      FEATURES: ${{ vars.features }}
      CUDA_ARCHS: ${{ vars.cuda-archs }}
      ACCEPT_NVCC_BUG: ${{ vars.accept-nvcc-bug }}
      NCCL_WANTED: ${{ vars.nccl-version }}
      TORCH_COMMIT: ${{ sources.pytorch.commit }}
      TORCH_PACKAGES: ${{ vars.torch-packages }}
      TORCH_ENV: ${{ vars.torch-env }}
    caches: [ccache]
    shards: { target: compile-shard, count: 8 }
    tags: ["${{ cell }}-${{ date }}-${{ sources.pytorch.short }}"]

  nightly-domain-wheels:
    context: ../dockerfiles
    dockerfile: ../dockerfiles/torch/Dockerfile
    target: domain-wheels
    bases:
      devel: ${{ vars.wheel-devel }}
    sources: [torchvision, torchaudio]
    needs: [nightly-torch-wheel]
    args:
      FEATURES: ${{ vars.features }}
      CUDA_ARCHS: ${{ vars.cuda-archs }}
      ACCEPT_NVCC_BUG: ${{ vars.accept-nvcc-bug }}
      DOMAIN_PACKAGES: ${{ vars.vision-packages }} ${{ vars.audio-packages }}
      VISION_COMMIT: ${{ sources.torchvision.commit }}
      VISION_ENV: ${{ vars.vision-env }}
      VISION_PINS: ${{ vars.vision-pins }}
      AUDIO_COMMIT: ${{ sources.torchaudio.commit }}
      AUDIO_ENV: ${{ vars.audio-env }}
      AUDIO_PINS: ${{ vars.audio-pins }}
    caches: [ccache]
    tags: ["${{ vars.tag }}"]

  nightly-torch:
    context: ../dockerfiles
    dockerfile: ../dockerfiles/torch/Dockerfile
    bases:
      runtime: ${{ vars.runtime }}
    needs: [nightly-triton, nightly-torch-wheel, nightly-domain-wheels]
    args:
      CUDA_ARCHS: ${{ vars.cuda-archs }}
      NVCC: ${{ vars.nvcc }}
      SYSTEM_TOOLS: ${{ vars.system-tools }}
      PYTHON_TOOLS: ${{ vars.python-tools }}
    tags: ["${{ vars.tag }}"]
    moving-tags: ["${{ cell }}"]
    checks:
      cpu:
        run: python /checks/cpu.py
        files: checks
        timeout: 10m
        env:
          FEATURES: ${{ vars.features }}
          LOCKED: >-
            torch=${{ sources.pytorch.version }}+git${{ sources.pytorch.commit }}
            torchvision=${{ sources.torchvision.version }}+git${{ sources.torchvision.commit }}
            torchaudio=${{ sources.torchaudio.version }}+git${{ sources.torchaudio.commit }}
            triton=${{ vars.triton-version }}
      compute:
        run: python /checks/compute.py
        files: checks
        timeout: 20m
      media:
        run: python /checks/media.py
        files: checks
        timeout: 10m
      gpu:
        <<: *on-gpu
        run: python /checks/gpu.py
        after: [cpu]
    benchmarks:
      speed:
        <<: *on-gpu
        run: python /checks/benchmark.py

  nightly-torch-extras:
    context: ../dockerfiles
    dockerfile: ../dockerfiles/torch-extras/Dockerfile
    bases:
      devel: ${{ vars.devel }}
    # Each is compiled in a stage of its own. A project lists those that it wants, and its own.
    sources: [deepspeed, apex, xformers]
    needs: [nightly-torch]
    args:
      CUDA_ARCHS: ${{ vars.cuda-archs }}
      ACCEPT_NVCC_BUG: ${{ vars.accept-nvcc-bug }}
      DEEPSPEED_OPS: ${{ vars.deepspeed-ops }}
      APEX_EXTENSIONS: ${{ vars.apex-extensions }}
    caches: [ccache]
    tags: ["${{ vars.tag }}"]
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
        <<: *on-gpu
        run: python /checks/extras_gpu.py
        after: [load]
