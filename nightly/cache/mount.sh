#!/bin/sh
# Runs inside a builder, with GNU's tools or BusyBox's, on the cache mount at /nightly-cache. mounts.py calls it.
#   list TOKEN                   lists the mount into /nightly-out; listing.py reads that
#   restore TOKEN LISTS TAR...   unpacks layers, less the paths in LISTS/NAME-OF-TAR; several may run at once
#   restore-archive TOKEN FILE   unpacks a gzipped tar file with one top folder, and lists the mount
#   pack TOKEN MOUNT-ID LISTS    packs the paths in each file of LISTS into a tar file of that name in /nightly-out
set -eu
export LC_ALL=C TAR_OPTIONS=--no-unquote PATH="/usr/bin:/bin:$PATH"
action=$1 token=$2 out=/nightly-out newline='
'
shift 2
for tool in cat cp date find grep md5sum mkdir rm stat tar xargs; do
    command -v $tool >/dev/null || { echo "there is no $tool"; exit 127; }
done
mkdir $out
cd /nightly-cache

# Lines cannot hold a name with a line break in it, so such a file stays behind.
find_files() {
    find . \( -path './.nightly-*' -o -name "*$newline*" \) -prune -o "$@" 2>/dev/null
}

list() {
    # The id lives as long as the mount does, which tells a deleted file from a mount that BuildKit has dropped.
    [ -s .nightly-mount ] || echo "$token" >.nightly-mount
    cat .nightly-mount >$out/id
    date +%s >$out/clock
    [ "$(find . -maxdepth 0 \( -type d -o -empty \) -exec stat -c %n {} +)" = . ]
    # A file may vanish while a build runs, so these may fail. `cat` fails if a list cannot be written.
    grep -Hns '' ./?/stats ./*/?/stats ./*/?/?/stats | cat >$out/counters
    find_files \( -type f -o -type l -o -type d -empty \) -exec stat -c '%f %s %Y %i %h %n' {} + | cat >$out/files
    # ccache's entries need no checksum. These are their names up to version 4.11, and after.
    old='[0-9a-v][0-9a-v][0-9a-v][0-9a-v]' hex='[0-9a-f]'
    six=$hex$hex$hex$hex$hex$hex
    find_files -type f ! -path "*/$hex/$hex/*$old${old}[RMW]" ! -path "*/$hex/$hex/$six$six$six$six$six$six$hex$hex" \
        -exec md5sum {} + | cat >$out/checksums
}

# Files are unpacked beside the others and then linked into place, so that a kill leaves no half file.
new=.nightly-new-$token
place() {
    # cp fails if another restore makes a folder at the same moment, and mkdir does not.
    (cd "$new" && find . -type d -print0) | xargs -0 mkdir -p
    # shellcheck disable=SC2016  # the inner shell expands it
    find "$new" -mindepth 1 -maxdepth 1 ! -name '.nightly-*' -exec sh -c 'cp -alf "$@" .' sh {} +
    rm -rf "$new"
}

restore() {
    lists=$1
    shift
    find . -maxdepth 1 -name '.nightly-new-*' -mmin +120 -exec rm -rf {} +
    for layer; do
        mkdir "$new"
        tar -xf "$layer" --numeric-owner -C "$new"
        (cd "$new" && xargs -0 rm -f <"$lists/${layer##*/}") 2>/dev/null || : # folders stay
        place
    done
}

pack() {
    [ "$(cat .nightly-mount)" = "$1" ] || { echo "BuildKit has dropped the mount"; exit 1; }
    for paths in "$2"/*; do
        layer=$out/${paths##*/}
        # tar also fails when a running build touches or removes a file, which leaves the archive whole.
        # shellcheck disable=SC2046  # each line is one argument; not every BusyBox has tar's -T
        if ! said=$(set -f; IFS=$newline; tar -cf "$layer" --numeric-owner --no-recursion $(cat "$paths") 2>&1); then
            echo "$said"
            case $said in *[Ww]rite\ * | *"No space"* | *"Wrote only"*) exit 1 ;; esac
            tar -tf "$layer" >/dev/null
        fi
    done
}

trap 'rm -rf "$new"' EXIT
case $action in
restore)
    restore "$@"
    exit
    ;;
restore-archive)
    mkdir "$new"
    tar -xzf "$1" --strip-components=1 -C "$new"
    place
    ;;
pack)
    pack "$@"
    exit
    ;;
esac
list
