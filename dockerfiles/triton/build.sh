#!/bin/bash
set -euo pipefail
source "$(dirname "$0")/../common/compile.sh"

cd /src/triton
# Older commits keep the Python project in a subfolder.
if [[ -f python/setup.py ]]; then cd python; fi
pip-install.sh build 'setuptools>=77' pyproject.toml

export TRITON_WHEEL_VERSION_SUFFIX="+git${TRITON_COMMIT:0:8}"
export TRITON_BUILD_WITH_CCACHE=ON TRITON_BUILD_PROTON=OFF TRITON_APPEND_CMAKE_ARGS=-DTRITON_BUILD_UT=OFF
build_wheel
