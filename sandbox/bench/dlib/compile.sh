#!/bin/sh
# Builds dlib and a program into /out. /out/result gets what that prints, and /out/compiles a line for each real compile.
set -eu
export CCACHE_DIR=/ccache CCACHE_PREFIX=/recipe/counted.sh CCACHE_COMPILERCHECK=content
# A checkout's files are freshly written, and ccache would not trust them.
export CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime

mkdir /out
: >/out/compiles
cmake -S /recipe -B /objects -G Ninja -DCMAKE_BUILD_TYPE=Release -DCUDA="$CUDA" -DNCCL="$NCCL" \
    -DCMAKE_C_COMPILER_LAUNCHER=ccache -DCMAKE_CXX_COMPILER_LAUNCHER=ccache
cmake --build /objects --parallel "$(nproc)"
cp /objects/program /out
echo "$(sed -n 's/^Version: //p' /src/PKG-INFO) $(/out/program)" >/out/result
