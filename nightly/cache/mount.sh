#!/bin/sh
# Runs inside a builder, with GNU's tools or BusyBox's, on the cache mount at /nightly-cache. mounts.py calls it.
# The first argument is a new token, and the others are one of these. All but `pack` end with a listing.
#   list                  lists the mount into /nightly-out
#   restore LISTS TARS    for each file in LISTS, unpacks the tar file of that name in TARS, less the listed paths
#   set-times LISTS       for each file in LISTS, gives the listed paths the time that is its name
#   pack MOUNT-ID LISTS   for each file in LISTS, packs the listed paths into a tar file of that name in /nightly-out
set -eu
export LC_ALL=C TAR_OPTIONS=--no-unquote PATH="/usr/bin:/bin:$PATH"
token=$1 action=$2 out=/nightly-out newline='
'
shift 2
for tool in cat cp date find grep md5sum mkdir rm rmdir stat tar touch xargs; do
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
# shellcheck disable=SC2016  # the inner shells expand these
place() {
    # What was a file may be a folder now, and the other way round.
    (cd "$new" && find . -type d -print0) |
        xargs -0 sh -c 'for path; do if [ -L "$path" ] || [ -f "$path" ]; then rm -f "$path"; fi; done' sh
    (cd "$new" && find . ! -type d -print0) |
        xargs -0 sh -c 'for path; do if [ -d "$path" ]; then rm -rf "$path"; fi; done' sh
    find "$new" -mindepth 1 -maxdepth 1 ! -name '.nightly-*' -exec sh -c 'cp -alf "$@" .' sh {} +
    rm -rf "$new"
}

restore() {
    find . -maxdepth 1 -name '.nightly-new-*' -mmin +120 -exec rm -rf {} +
    for unwanted in "$1"/*; do
        mkdir "$new"
        tar -xf "$2/${unwanted##*/}" --numeric-owner -C "$new"
        # Each tool fails on what is for the other, and rmdir on a folder that still holds a wanted file.
        for remove in "rm -f" rmdir; do
            # shellcheck disable=SC2086  # two words
            (cd "$new" && xargs -0 $remove <"$unwanted") 2>/dev/null || :
        done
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
    ;;
set-times)
    for paths in "$1"/*; do
        xargs -0 touch -c -d "@${paths##*/}" <"$paths"
    done
    ;;
pack)
    pack "$@"
    exit
    ;;
esac
list
