#!/bin/bash
# Usage: pinned-packages.sh REGULAR-EXPRESSION
# Prints NAME=VERSION for each installed system package whose whole name matches.
set -euo pipefail

dpkg-query --show --showformat '${db:Status-Status} ${Package} ${Version}\n' |
    awk -v names="^($1)\$" '$1 == "installed" && $2 ~ names { print $2 "=" $3 }'
