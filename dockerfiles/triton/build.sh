#!/bin/bash
# The triton wheel in /wheels, from a source that is a checkout or already a wheel.
set -euo pipefail
source "$(dirname "$0")/../common/compile.sh"

compile() {
    # With .git, triton would add a suffix of its own to ours.
    rm -rf .git
    # Older commits keep the Python project in a subfolder.
    if [[ -f python/setup.py ]]; then cd python; fi
    pip-install.sh build pyproject.toml
    # shellcheck disable=SC2086
    pip-install.sh ${TRITON_PINS:-}

    export TRITON_WHEEL_VERSION_SUFFIX="+git${TRITON_COMMIT:0:8}" TRITON_BUILD_WITH_CCACHE=ON
    export TRITON_APPEND_CMAKE_ARGS="-DTRITON_BUILD_UT=OFF ${TRITON_APPEND_CMAKE_ARGS:-}"
    if [[ ${SHARDS:-} ]]; then shard.py --run bash -c build_wheel; else build_wheel; fi
}

pip-install.sh 'setuptools>=77'
cd /src/triton
if compgen -G '*.whl' >/dev/null; then install -D --mode 644 --target-directory /wheels ./*.whl; else compile; fi
[[ ! ${SHARDS:-} ]] || exit 0

pip-install.sh /wheels/*.whl
TRITON_CACHE_DIR=$(mktemp --directory) python /recipe/triton/probe.py ||
    fail "this triton cannot compile a kernel; see its words above"
