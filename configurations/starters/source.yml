# PyTorch compiled from the heads of its repositories, which takes hours. `nightly config` shows all that this means.
# With no GPU to check on, write `extends: [source, no-gpu]`, which tags untested images.
extends: source

# Without a registry, the images go to your Docker engine.
# registry: ghcr.io/acme/ml

# sources:
#   fastops: {git: "https://github.com/acme/fastops"}

images:
  nightly-torch-extras:
    sources: [deepspeed, apex, xformers] # each is compiled; add yours, such as fastops
    # checks:
    #   mine: {run: pytest /checks, files: tests, lane: gpu}
