#!/bin/sh
# Builds /src into /out/program. /out/result gets what that prints, and /out/compiles a line for each real compile.
set -eu
share=$(cat /run/secrets/nightly-share 2>/dev/null || echo 1)
# Depend mode spares a miss its extra run of the preprocessor.
export CCACHE_DIR=/ccache CCACHE_DEPEND=1 CCACHE_COMPILERCHECK=string:bench CCACHE_COMPILERTYPE=gcc CCACHE_MAXSIZE=20G
export COMPILES=/out/compiles

mkdir /out
: >$COMPILES
cd /objects
for file in /src/*.cpp; do
    case $file in
    *-common.cpp) echo "$file -DCUDA=0 -DNCCL=0" ;;
    *-cuda.cpp) echo "$file -DCUDA=$CUDA -DNCCL=0" ;;
    *) echo "$file -DCUDA=$CUDA -DNCCL=$NCCL" ;;
    esac
done | xargs -n 3 -P $((($(nproc) + share - 1) / share)) ccache /padded-g++.sh -O2 -MD -c
g++-12 -s -fno-use-linker-plugin ./*.o -o /out/program
/out/program ./*.o >/out/result
