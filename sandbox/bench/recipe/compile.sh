#!/bin/sh
# Usage: compile.sh NAME FLAGS. Builds /src into /out/NAME, and notes in /out/NAME.span when compilers ran.
set -eu
name=$1 flags=$2
share=$(cat /run/secrets/nightly-share 2>/dev/null || echo 1)
# Depend mode spares a miss its extra run of the preprocessor.
export CCACHE_DIR=/ccache CCACHE_DEPEND=1 CCACHE_COMPILERCHECK=string:bench

mkdir /objects /out
cd /objects
read -r start _ </proc/uptime
# shellcheck disable=SC2086  # flags are words
printf '%s\n' /src/*.cpp | xargs -n 1 -P $((($(nproc) + share - 1) / share)) "$LAUNCHER" g++-12 -O2 -MD $flags -c
read -r end _ </proc/uptime
echo "$start $end" >"/out/$name.span"
g++-12 -static -s -fno-use-linker-plugin ./*.o -o "/out/$name"
