#!/bin/bash
# Lets apt fetch and unpack source packages.
set -euo pipefail

sed --in-place '/^deb /{p;s/^deb /deb-src /}; s/^Types: deb$/Types: deb deb-src/' \
    /etc/apt/sources.list{,.d/*} 2>/dev/null || true # a base has one of the two formats
apt-get update --quiet --error-on=any
apt-get install --quiet --yes --no-install-recommends dpkg-dev flatbuffers-compiler
