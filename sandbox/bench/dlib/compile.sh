#!/bin/sh
# Builds dlib and a program into /out, or with $SHARD only that part of their objects.
set -eu
trap times EXIT
export CCACHE_DIR=/ccache CCACHE_COMPILERCHECK=content
# A checkout's files are freshly written, and ccache would not trust them.
export CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime

cmake -S /recipe -B /objects -G Ninja -DCMAKE_BUILD_TYPE=Release -DCUDA="$CUDA" -DNCCL="$NCCL" \
    -DCMAKE_C_COMPILER_LAUNCHER=ccache -DCMAKE_CXX_COMPILER_LAUNCHER=ccache
if [ "${SHARD:-}" ]; then
    MAX_JOBS=$(nproc) python3 /recipe/shard.py /objects
else
    cmake --build /objects --parallel "$(nproc)"
    mkdir /out
    cp /objects/program /out
    /out/program
fi
