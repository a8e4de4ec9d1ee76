#!/bin/bash
# Usage: make-venv.sh [SYSTEM-PACKAGE]...
# Python in /opt/venv, with a compiler and headers: Triton and torch.compile need them at run time too.
set -euo pipefail
source "$(dirname "$0")/env.sh"

# Prints the path of python3 if that is new enough, or else of a newer Python that the base brings.
find_python() {
    local name
    for name in python3 python3.{15..11}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            realpath "$(command -v "$name")"
            return
        fi
    done
}

[[ -n $(find_python) ]] || apt-install.sh python3
python=$(find_python)
[[ -n $python ]] || fail "the base has $(python3 --version); put Python 3.11 or newer on its PATH"
# Debian splits the headers and venv off into packages of their own.
if [[ $python == /usr/bin/* ]]; then set -- "$@" "${python##*/}-dev" "${python##*/}-venv"; fi
apt-install.sh ca-certificates g++ "$@"
"$python" -m venv /opt/venv
