#!/bin/bash
# Usage: package-folders.sh REGULAR-EXPRESSION
# NVIDIA puts some libraries in a folder for each CUDA version, where no compiler or loader looks. This prints the
# folders in which those packages have a file whose whole name matches.
set -euo pipefail

"$(dirname "$0")/pinned-packages.sh" 'lib(cusparselt|nvshmem|cudss)[0-9]+-.*' | cut --delimiter = --fields 1 |
    xargs --no-run-if-empty dpkg-query --listfiles |
    sed --quiet --regexp-extended "s#/($1)\$##p" | sort --unique
