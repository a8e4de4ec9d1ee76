#!/bin/bash
# Usage: nvcc --list-gpu-code | cuda-archs.sh "8.0 9.0a 12.0"
# Prints those of the wanted architectures that the toolkit knows, as a TORCH_CUDA_ARCH_LIST.
# The newest without an "a" also gets PTX, so that later GPUs can run the image. PTX with an "a" fits one GPU only.
set -euo pipefail
source "$(dirname "$0")/env.sh"

known=$(cat)
kept=()
for arch in $(tr -s '; ' '\n' <<<"${1//+PTX/}" | sort --version-sort --unique); do
    if grep --quiet --line-regexp "sm_${arch//[.a]/}" <<<"$known"; then
        kept+=("$arch")
    else
        echo "note: this CUDA toolkit cannot compile for $arch, which is left out" >&2
    fi
done
((${#kept[@]})) || fail "this CUDA toolkit knows none of CUDA_ARCHS ($1)"
IFS=';'
sed --regexp-extended 's/(.*\.[0-9])(;|$)/\1+PTX\2/' <<<"${kept[*]}"
