#!/bin/sh
# g++, but each object ends in $PADDING times 100 kB of random bytes, which do not compress.
set -eu
g++-12 "$@"
for argument; do
    case $argument in *.cpp) name=${argument##*/} ;; esac
done
dd if=/dev/urandom bs=100000 count="$PADDING" 2>/dev/null >>"${name%.cpp}.o"
echo "$name" >>"$COMPILES"
