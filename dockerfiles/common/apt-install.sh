#!/bin/bash
# Usage: apt-install.sh NAME[=VERSION]...
# Installs only what the base lacks, so its held packages and its own build of NCCL stay as they are.
set -euo pipefail
source "$(dirname "$0")/env.sh"

missing=()
for package in "$@"; do
    status=$(dpkg-query --show --showformat '${db:Status-Status}' "${package%%=*}" 2>/dev/null || true)
    [[ $status == installed* ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

apt=(apt-get --quiet --option Acquire::Retries=5)
"${apt[@]}" update --error-on=any
DEBIAN_FRONTEND=noninteractive "${apt[@]}" install --yes --no-install-recommends "${missing[@]}"
folders=$(package-folders.sh 'lib[^/]*\.so[.0-9]*')
if [[ -n $folders ]]; then
    echo "$folders" >/etc/ld.so.conf.d/nightly.conf
    ldconfig
fi
apt-get clean
rm -rf /var/lib/apt/lists/* /var/log/{apt/*,dpkg.log,alternatives.log} /var/cache/ldconfig/aux-cache
