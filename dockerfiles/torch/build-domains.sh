#!/bin/bash
# torchvision and torchaudio, against the torch that was just installed.
set -euo pipefail
source "$(dirname "$0")/../common/compile.sh"

use_ccache_for_extensions
export USE_CUDA=0
if [[ " $FEATURES " == *" cuda "* ]]; then
    use_cuda
    USE_CUDA=1
fi

cd /src/torchvision
BUILD_VERSION=$(version_at "${VISION_COMMIT:?}") build_wheel
cd /src/torchaudio
BUILD_VERSION=$(version_at "${AUDIO_COMMIT:?}") build_wheel

/recipe/torch/linked-packages.sh /wheels/*.whl >/system-packages.txt
