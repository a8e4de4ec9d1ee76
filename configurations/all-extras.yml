# Adds flash-attention and TransformerEngine to the extras. Give it after the recipe:
#     extends: [source, all-extras]

sources:
  flash-attention:
    pypi: flash-attn
  transformer-engine:
    pypi: transformer-engine-torch

vars:
  # TransformerEngine compiles some kernels as it runs, and needs CUDA's headers for that.
  nvcc: true

images:
  nightly-torch-extras:
    sources: [deepspeed, apex, xformers, flash-attention, transformer-engine]
