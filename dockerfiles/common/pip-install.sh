#!/bin/bash
# Runs pip_install.py with the settings that make installed bytecode reproducible.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec python "$(dirname "$0")/pip_install.py" "$@"
