#!/bin/bash
# Installs the extras in /built, and lists their packages in /opt/venv/extras.txt for the checks.
set -euo pipefail
source "$(dirname "$0")/../common/env.sh"

[[ -n $(ls /built) ]] || fail "no extra is selected; list one, such as deepspeed, in the image's sources"
sort --unique /built/*/system-packages.txt | xargs apt-install.sh --or-newer
pip-install.sh /built/*/*.whl
basename --multiple /built/*/*.whl | cut --delimiter - --fields 1 >/opt/venv/extras.txt
