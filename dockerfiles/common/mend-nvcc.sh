#!/bin/bash
# NVIDIA has published no image with the compiler of CUDA 13.2.2, which mends the bug that check-nvcc.sh describes.
# So a base that got an older 13.2 from NVIDIA's apt archive takes the mended one from there.
set -euo pipefail
source "$(dirname "$0")/env.sh"

mended=()
for package in {cuda-nvcc,cuda-crt,cuda-nvrtc,cuda-nvrtc-dev,libnvvm,libnvptxcompiler,libnvjitlink,libnvjitlink-dev}-13-2; do
    if [[ -n $(installed_version "$package") ]]; then mended+=("$package=13.2.86-1"); fi
done
apt-install.sh --or-newer "${mended[@]}" || fail "apt cannot install CUDA 13.2's mended compiler: ${mended[*]}"
