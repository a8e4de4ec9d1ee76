# Cells on CoreWeave's nccl-tests images, which add HPC-X and their own build of NCCL.
cuda: [13.2.1]
os: [ubuntu24.04]
include:
  # These two end that image's tag: see the table in github.com/coreweave/nccl-tests.
  - nccl: 2.31.2-1
    nccl-tests-hash: 478d8e5
