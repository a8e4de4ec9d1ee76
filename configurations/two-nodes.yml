# All-reduces over the GPUs of two nodes. Give it after `kubernetes` or `slurm`:
#     extends: [source, kubernetes, two-nodes]

vars:
  gpus-per-node: 8

x-all-reduce: &all-reduce
  run: python /checks/all_reduce.py
  files: checks
  lane: gpu
  nodes: 2
  gpus: ${{ vars.gpus-per-node }}
  allow-skip: ${{ vars.allow-untested }}
  timeout: 10m
  after: [cpu]

images:
  nightly-torch:
    # A wrong sum rejects the image. Lower bandwidth is only reported.
    checks:
      all-reduce: *all-reduce
    benchmarks:
      bandwidth: { <<: *all-reduce, rounds: 6 }
