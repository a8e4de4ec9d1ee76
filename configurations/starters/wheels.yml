# Tonight's official wheels of torch, with your extensions compiled on them. `nightly config` shows all that this means.
# With no GPU to check on, write `extends: [wheels, no-gpu]`, which tags untested images.
extends: wheels

# Without a registry, the images go to your Docker engine.
# registry: ghcr.io/acme/ml

# sources:
#   fastops: {git: "https://github.com/acme/fastops"}

images:
  nightly-torch-extras:
    sources: [deepspeed] # each is compiled; add yours, such as fastops
    # checks:
    #   mine: {run: pytest /checks, files: tests, lane: gpu}
