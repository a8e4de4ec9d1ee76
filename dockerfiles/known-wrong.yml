# Faults of earlier releases' recipes. nightly warns of a file in a build's context that `has` one text and `lacks` the other.

- file: common/compile.sh
  has: CCACHE_DIR=/ccache
  lacks: CCACHE_NAMESPACE
  effect: its cache can return stale CUDA code

- file: common/ccache
  has: nvcc_digest.py
  lacks: LAUNCHER_SHIMS
  effect: an extension that builds with CMake can keep the objects of an older compiler

- file: common/ccache
  has: nvcc_digest.py
  lacks: is_uncachable
  effect: its cache can return stale objects for assembly files and for -march=native
