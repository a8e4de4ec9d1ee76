#!/bin/bash
# Usage: jobs.sh GIB-PER-JOB [CORES MEMORY-KIB SHARE]
# Prints how many compilers fit in this build's share of the memory.
# Cores are not divided: the kernel shares those out, and gives all to the build that is left.
set -euo pipefail
source "$(dirname "$0")/env.sh"

memory_kib() {
    local total limit
    total=$(awk '/^MemTotal:/ { print $2 }' /proc/meminfo)
    limit=$(cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null || true)
    if [[ $limit =~ ^[0-9]+$ ]] && ((limit / 1024 < total)); then total=$((limit / 1024)); fi
    echo "$total"
}

# nproc would obey a base image's OMP_NUM_THREADS.
cores=${2:-$(env -u OMP_NUM_THREADS nproc)}
memory=${3:-$(memory_kib)}
share=${4:-$(cat /run/secrets/nightly-share 2>/dev/null || echo 1)}

by_memory=$((memory / ($1 * 1024 * 1024) / share))
jobs=$((cores < by_memory ? cores : by_memory))
echo $((jobs > 1 ? jobs : 1))
