#!/bin/bash
# Usage: jobs.sh GIB-PER-JOB [CORES MEMORY-KIB SHARE]
# Prints how many compilers fit in this build's share of the memory, and that share in GiB.
# Cores are not divided: the kernel shares those out, and gives all to the build that is left.
set -euo pipefail
source "$(dirname "$0")/env.sh"

# A step sees only its own cgroup, so nightly passes on what the builder's pod or container is limited to.
LIMITS=/run/secrets/nightly-limits
CGROUP=/sys/fs/cgroup

# Usage: of FILE AWK-PROGRAM
of() { [[ ! -r $1 ]] || awk "$2" "$1"; }

least() { grep --extended-regexp --line-regexp '[1-9][0-9]*' | sort --numeric-sort | sed --quiet 1p; }

# Prints "QUOTA PERIOD", which cgroup 1 keeps in two files.
cpu_quota() { cat $CGROUP/cpu.max $CGROUP/cpu/cpu.cfs_{quota,period}_us 2>/dev/null | xargs || true; }

# shellcheck disable=SC2016  # these are awk's fields
cores() {
    env -u OMP_NUM_THREADS nproc # which would obey that variable
    of $LIMITS '$1 == "cores" { print $2 }'
    cpu_quota | awk '$1 ~ /^[1-9]/ { print int(($1 + $2 - 1) / $2) }'
}

# shellcheck disable=SC2016
memory_kib() {
    of /proc/meminfo '$1 == "MemTotal:" { print $2 }'
    of $LIMITS '$1 == "memory" { printf "%.0f\n", $2 / 1024 }'
    of $CGROUP/memory.max '{ printf "%.0f\n", $1 / 1024 }'
    of $CGROUP/memory/memory.stat '$1 == "hierarchical_memory_limit" { printf "%.0f\n", $2 / 1024 }'
}

cores=${2:-$(cores | least)}
memory=${3:-$(memory_kib | least)}
share=${4:-$(cat /run/secrets/nightly-share 2>/dev/null || echo 1)}

gib=$((memory / 1024 / 1024 / share))
jobs=$((cores < gib / $1 ? cores : gib / $1))
echo "$((jobs > 1 ? jobs : 1)) $gib"
