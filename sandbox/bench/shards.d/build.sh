#!/bin/bash
# Builds RocksDB with the recipes' settings, or with $SHARDS one part of its objects.
set -euo pipefail
export GIB_PER_JOB=2
# shellcheck source=../../../dockerfiles/common/compile.sh
source /recipe/compile.sh

cd /src
cmake -B build -G Ninja -C bench-settings.cmake
if [[ ${SHARDS:-} ]]; then
    shard.py build
else
    cmake --build build
    mv build/librocksdb.a /
fi
