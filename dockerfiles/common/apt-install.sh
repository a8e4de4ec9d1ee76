#!/bin/bash
# Usage: apt-install.sh [--or-newer] NAME[=VERSION]...
# Installs what the base lacks, or has in another version than the one named, even if the base holds it.
# With --or-newer the base keeps a later release, or its own build of the same one, as it may have of NCCL.
set -euo pipefail
source "$(dirname "$0")/env.sh"

or_newer=false
if [[ ${1:-} == --or-newer ]]; then or_newer=true && shift; fi

# Usage: is_there NAME [VERSION]. As for apt, a version may have a star in it.
is_there() {
    local found
    found=$(installed_version "$1")
    [[ -n $found ]] || return 1
    # shellcheck disable=SC2053
    [[ $found != ${2:-*} ]] || return 0
    $or_newer && dpkg --compare-versions "${found%%+*}" ge "${2%%+*}"
}

missing=()
for package in "$@"; do
    IFS='=' read -r name version <<<"$package"
    is_there "$name" "$version" || missing+=("$package")
done
((${#missing[@]})) || exit 0

apt=(apt-get --quiet --option Acquire::Retries=5)
"${apt[@]}" update --error-on=any
options=(--yes --no-install-recommends)
if [[ ${missing[*]} == *=* ]]; then options+=(--allow-downgrades --allow-change-held-packages); fi
DEBIAN_FRONTEND=noninteractive "${apt[@]}" install "${options[@]}" "${missing[@]}"
folders=$(package-folders.sh 'lib[^/]*\.so[.0-9]*')
if [[ -n $folders ]]; then
    echo "$folders" >/etc/ld.so.conf.d/nightly.conf
    ldconfig
fi
apt-get clean
rm -rf /var/lib/apt/lists/* /var/log/{apt/*,dpkg.log,alternatives.log} /var/cache/ldconfig/aux-cache
