#!/bin/bash
# Installs the extras in /wheels, and lists their packages in /opt/venv/extras.txt for the checks.
set -euo pipefail
source "$(dirname "$0")/../common/env.sh"

[[ -n $(ls /wheels) ]] || fail "no extra is selected; list one, such as deepspeed, in the image's sources"
sort --unique /wheels/*/system-packages.txt | xargs apt-install.sh --or-newer
pip-install.sh /wheels/*/*.whl
basename --multiple /wheels/*/*.whl | cut --delimiter - --fields 1 >/opt/venv/extras.txt
