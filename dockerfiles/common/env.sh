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

# Usage: installed_version SYSTEM-PACKAGE. Prints nothing if it is not installed.
installed_version() {
    { dpkg-query --show --showformat '${db:Status-Status} ${Version}\n' "$1" 2>/dev/null || true; } |
        awk '$1 == "installed" && !seen++ { print $2 }'
}

# Prints it in full, such as 13.2.86.
nvcc_version() {
    command -v nvcc >/dev/null || fail "the devel base has no nvcc on its PATH"
    nvcc --version | grep --only-matching --perl-regexp ', V\K[\d.]+'
}
