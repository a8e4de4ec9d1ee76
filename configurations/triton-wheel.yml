# Takes a released wheel of triton in place of compiling the commit that pytorch pins. Give it after the recipe:
#     extends: [source, triton-wheel]

sources:
  triton:
    git: null
    pinned-by: null
    pypi: triton
    version: ${{ vars.triton-release }}
    wheel:
      python: ${{ vars.python }}
      platform: manylinux_2_28_x86_64

vars:
  # The release that your torch was made for, such as ==3.2.0. Empty text is the newest.
  triton-release: ""
  # The Python of the base images.
  python: "3.12"
  triton-version: ${{ sources.triton.version }}

images:
  nightly-triton:
    shards: null
