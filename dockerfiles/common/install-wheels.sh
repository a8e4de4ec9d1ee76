#!/bin/bash
# Usage: install-wheels.sh FOLDER
# Installs the wheels of the image that is mounted there. One that the configuration leaves out is empty.
set -euo pipefail
if [[ -d $1/wheels ]]; then "$(dirname "$0")/pip-install.sh" "$1"/wheels/*.whl; fi
