# shellcheck shell=bash
# Sourced by every script: keep the clock out of wheels and bytecode.
shopt -s inherit_errexit
export SOURCE_DATE_EPOCH=315532800 PYTHONHASHSEED=0 PYTHONDONTWRITEBYTECODE=1 LC_ALL=C.UTF-8
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
PATH="$(realpath "$(dirname "${BASH_SOURCE[0]}")"):$PATH"

# Usage: wanted FEATURE
wanted() { [[ " $FEATURES " == *" $1 "* ]]; }

fail() {
    echo "error: $*" >&2
    exit 1
}
