#!/bin/bash
# Writes what the wheels in /images need to /system-packages.txt and /requirements.txt.
set -euo pipefail
source "$(dirname "$0")/../common/env.sh"

lists=(/images/*/packages/linked.txt)
tools=()
case $NVCC in
true)
    grep --quiet '^cuda-nvcc-' /images/torch/packages/nvcc.txt ||
        fail "nvcc is true, but the devel base did not get its nvcc from apt; use that base as the runtime instead"
    lists+=(/images/torch/packages/nvcc.txt)
    tools=(ninja)
    ;;
false) ;;
*) fail "nvcc must be true or false, not '$NVCC'" ;;
esac
sort --unique "${lists[@]}" >/system-packages.txt
# A base with an Open MPI of its own, such as HPC-X, keeps it.
if command -v ompi_info >/dev/null; then sed --in-place '/^libopenmpi/d' /system-packages.txt; fi
pip-install.sh --list /images/*/wheels/*.whl "${tools[@]}" >/requirements.txt
