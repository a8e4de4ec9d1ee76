# A released torch from its wheel, with only the extensions compiled: minutes instead of hours.
#     nightly build -c configurations/prebuilt-torch.yml

name: prebuilt

sources:
  deepspeed:
    pypi: deepspeed

vars:
  torch: 2.13.0
  # The toolkit must be the CUDA version that the wheel was built for. The wheel brings the run-time libraries.
  devel: nvidia/cuda:13.0.2-devel-ubuntu24.04
  runtime: nvidia/cuda:13.0.2-base-ubuntu24.04
  deepspeed-ops: cpu_adam fused_adam

variants:
  prebuilt:
    matrix:
      os: [ubuntu24.04]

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
      DEEPSPEED_OPS: ${{ vars.deepspeed-ops }}
    caches: [ccache]
    tags: ["${{ cell }}-${{ date }}-torch${{ vars.torch }}-deepspeed${{ sources.deepspeed.version }}"]
    moving-tags: ["${{ cell }}"]
    checks:
      cpu-adam:
        run: python /checks/cpu_adam.py
        files: checks
        timeout: 10m
