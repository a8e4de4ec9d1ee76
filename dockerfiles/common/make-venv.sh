#!/bin/bash
# Usage: make-venv.sh [SYSTEM-PACKAGE]...
# Python in /opt/venv, with a compiler and headers: Triton and torch.compile need them at run time too.
set -euo pipefail
source "$(dirname "$0")/env.sh"

apt-install.sh ca-certificates g++ python3-dev python3-venv "$@"
python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: the base needs Python 3.11 or newer")'
python3 -m venv /opt/venv
