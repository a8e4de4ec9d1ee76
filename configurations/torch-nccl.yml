# Cells on CoreWeave's nccl-tests images, which add HPC-X and a newer NCCL.
cuda: [12.9.1, 13.2.1]
os: [ubuntu24.04]
include:
  # These two end that image's tag: see the table in github.com/coreweave/nccl-tests.
  - nccl: 2.30.4-1
    nccl-tests-hash: 2eedd7c
