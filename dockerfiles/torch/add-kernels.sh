#!/bin/bash
# Usage: add-kernels.sh WHEEL, in the built checkout of pytorch, with that wheel installed.
# Official wheels get their ahead-of-time kernels in this second stage. An older source has none.
set -euo pipefail
source "$(dirname "$0")/../common/env.sh"

stage=tools/native_aot/build_stage2.py
grep --quiet --no-messages -- --print-verdict "$stage" || exit 0
verdict=$(python "$stage" --print-verdict)
[[ $verdict == RUN ]] || exit 0

# pytorch pins the compilers of these kernels in that function.
if ! bash -ec 'source .ci/pytorch/common_utils.sh; install_cutlass_dsl' || ! python "$stage" --wheel "$1"; then
    fail "the ahead-of-time kernels did not build; TORCH_NATIVE_AOT=0 in torch-env leaves them out"
fi
