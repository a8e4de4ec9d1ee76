#!/bin/bash
# Usage: preprocess.sh COMPILER ARGUMENT...
# ccache runs the preprocessor through this, which leaves the note that direct.sh describes.
set -euo pipefail
source "${0%/*}/direct.sh"

noting_lookups "$@"
if [[ -s $LOOKUPS ]]; then write_note; fi
