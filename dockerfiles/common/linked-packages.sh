#!/bin/bash
# Usage: linked-packages.sh WHEEL...
# Prints the system packages whose libraries the wheels link. A list kept by hand goes stale whenever
# upstream links something new.
set -euo pipefail
source "$(dirname "$0")/env.sh"

unpacked=$(mktemp --directory)
trap 'rm -rf "$unpacked"' EXIT
for wheel in "$@"; do python -m zipfile --extract "$wheel" "$unpacked"; done

# Not the driver's, which the host brings.
libraries() {
    { find "$unpacked" -type f -name '*.so*' -exec ldd {} + 2>/dev/null || true; } |
        awk -v own="$unpacked" -v driver='^lib(cuda[.]|cudadebugger[.]|nvcuvid[.]|nvidia-)' \
            '$3 ~ /^\// && index($3, own) != 1 && $1 !~ driver { print $3 }' |
        xargs --no-run-if-empty realpath | sort --unique
}

owners() {
    local library
    for library in $(libraries); do
        # dpkg may know /usr/lib/x as /lib/x. What it does not know at all, such as HPC-X, came with the base.
        dpkg-query --search "$library" "${library#/usr}" 2>/dev/null | cut --delimiter : --fields 1 || true
    done | sort --unique
}

for package in $(owners); do
    case $package in
    # NVIDIA keeps old versions, and its newest may be for another CUDA. The distribution keeps only its newest.
    libcu*-[0-9][0-9]* | libn[pv]*-[0-9][0-9]* | cuda-* | libnccl*) pinned-packages.sh "$package" ;;
    *) echo "$package" ;;
    esac
done
