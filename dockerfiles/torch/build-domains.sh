#!/bin/bash
# The wheels of torchvision and torchaudio, against the torch wheel in /torch.
set -euo pipefail
source "$(dirname "$0")/../common/compile.sh"

pip-install.sh /torch/wheels/*.whl
use_launcher
export USE_CUDA=0
if wanted cuda; then
    use_cuda
    USE_CUDA=1
fi

# Usage: build_domain NAME COMMIT VARIABLES PINS
build_domain() {
    cd "/src/$1"
    if [[ -f pyproject.toml ]]; then pip-install.sh pyproject.toml; fi
    # shellcheck disable=SC2086
    pip-install.sh $4
    BUILD_VERSION=$(version_at "$2") env --split-string "$3 bash" -c build_wheel || fail "$1 did not build"
}
build_domain torchvision "${VISION_COMMIT:?}" "${VISION_ENV:-}" "${VISION_PINS:-}"
build_domain torchaudio "${AUDIO_COMMIT:?}" "${AUDIO_ENV:-}" "${AUDIO_PINS:-}"

mkdir /packages
linked-packages.sh /wheels/*.whl >/packages/linked.txt
