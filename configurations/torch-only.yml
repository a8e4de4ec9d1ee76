# An image of torch alone, without triton, torchvision, torchaudio or the extras. Give it after the recipe:
#     extends: [source, torch-only]

sources: { triton: null, torchvision: null, torchaudio: null, deepspeed: null, apex: null, xformers: null }

vars:
  version-string: torch${{ sources.pytorch.version }}
  triton-version: null

caches: { triton-downloads: null }

images:
  nightly-triton: null
  nightly-domain-wheels: null
  nightly-torch-extras: null
  nightly-torch:
    needs: [nightly-torch-wheel]
    checks:
      cpu:
        env:
          LOCKED: torch=${{ sources.pytorch.version }}+git${{ sources.pytorch.commit }}
      media: null
    # One of them needs triton.
    benchmarks: null
