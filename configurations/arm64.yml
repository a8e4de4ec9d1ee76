# Builds every image for both x86-64 and arm64. Give it after the recipe, with a builder of each kind under
# build.builders: an emulated compile of torch would take days.
#     extends: [source, arm64]

x-both: &both
  platforms: [linux/amd64, linux/arm64]

images:
  nightly-triton: *both
  nightly-torch-wheel: *both
  nightly-domain-wheels: *both
  nightly-torch: *both
  nightly-torch-extras: *both
