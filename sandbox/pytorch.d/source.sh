#!/bin/bash
# Unpacks Debian's source package of pytorch into /source, and undoes what is only Debian's way of packaging it.
set -euo pipefail

sed --in-place '/^deb /{p;s/^deb /deb-src /}; s/^Types: deb$/Types: deb deb-src/' \
    /etc/apt/sources.list{,.d/*} 2>/dev/null || true # a base has one of the two formats
apt-get update --quiet --error-on=any
apt-get install --quiet --yes --no-install-recommends dpkg-dev flatbuffers-compiler
cd "$(mktemp --directory)"
apt-get source pytorch
mv pytorch-*/ /source
cd /source

# Debian fixes the version, and installs the libraries where the loader looks anyway. A wheel can do neither.
patch --reverse --strip 1 <debian/patches/2000-version.patch
# shellcheck disable=SC2016
sed --in-place 's/^set(CMAKE_INSTALL_RPATH "")/set(CMAKE_INSTALL_RPATH "${_rpath_portable_origin}")/' \
    cmake/Dependencies.cmake
sed --in-place '/^option(HAVE_SOVERSION/s/ ON)/ OFF)/; /^set(CMAKE_VERBOSE_MAKEFILE ON)/d' CMakeLists.txt
sed --in-place "s/, max_jobs, '-v'\]/, max_jobs]/" tools/setup_helpers/cmake.py
rm -r .pc

# The generated header must come from the flatbuffers that it is compiled with.
cd torch/csrc/jit/serialization
flatc --cpp --gen-mutable --scoped-enums mobile_bytecode.fbs
