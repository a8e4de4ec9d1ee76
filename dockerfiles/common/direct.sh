# shellcheck shell=bash
# Sourced by `ccache` and preprocess.sh: the notes that make ccache's direct mode exact.
#
# Direct mode spares the preprocessor by checking the headers that a compile read. It does not check where the compile
# looked in vain, so it would miss a new header that hides another, or that __has_include asks for. So each run of the
# preprocessor leaves a note of those paths, and what ccache learns in that run is salted with the note's name. That
# salt is given again only while the paths are as they were.
#
# A note is named like an entry of ccache's, so that it leaves the cache like one, and is never changed. Its first line
# has the state of its paths, and what nvcc_digest.py printed. The paths follow, gzipped.

# Cells with other headers, and the trials of a bisection, each have a note of their own for one command.
NOTES_TRIED=6

# Usage: find_notes COMMAND-AS-TEXT
# Sets NOTES to how the paths of that command's notes begin.
find_notes() {
    local key
    key=$(md5sum <<<"$1")
    NOTES=$CCACHE_DIR/${key:0:1}/${key:1:1}/${key:2:24}
}

# Usage: hit_directly CCACHE COMPILER ARGUMENT...
hit_directly() {
    local notes=("$NOTES"*) note state digest
    [[ -e ${notes[0]} ]] || return 1
    for note in "${notes[@]:0:NOTES_TRIED}"; do
        { read -r state digest && [[ $(state_of_paths) == "$state  -" ]]; } <"$note" || continue
        [[ ! $IS_NVCC ]] || echo "$digest" >"$NVCC_DIGEST"
        # Without a preprocessor or compiler, ccache either hits or fails, and stores nothing more under this salt.
        CCACHE_PREFIX_CPP=false CCACHE_PREFIX=false with_salt "$note" "$@" || continue
        touch --no-create "$note"
        return
    done
    return 1
}

# Usage: with_new_note CCACHE COMPILER ARGUMENT...
with_new_note() {
    # Counting the microseconds down puts the newest note first.
    printf -v NOTE '%s%014x' "$NOTES" $((16 ** 14 - ${EPOCHREALTIME//[!0-9]/}))
    export NOTE
    CCACHE_PREFIX_CPP=preprocess.sh with_salt "$NOTE" "$@"
}

# Usage: with_salt NOTE COMMAND...
# ccache hashes this variable into the direct mode's key alone, and only Objective-C searches it.
with_salt() {
    OBJC_INCLUDE_PATH=${OBJC_INCLUDE_PATH:+$OBJC_INCLUDE_PATH:}/${1##*/} "${@:2}"
}

# Usage: noting_lookups COMMAND...
noting_lookups() {
    LD_PRELOAD=$COMPILE_SCRATCH/lookups.so${LD_PRELOAD:+:$LD_PRELOAD} "$@"
}

# Writes $NOTE from what lookups.c has left in $LOOKUPS.
write_note() {
    local digest='' state new
    [[ ! $IS_NVCC ]] || digest=$(<"$NVCC_DIGEST")
    sort --unique "$LOOKUPS" | gzip --no-name >"$LOOKUPS.gz"
    state=$(state_of_paths <"$LOOKUPS.gz")
    mkdir --parents "${NOTE%/*}"
    new=$(mktemp "${NOTE%/*}/note.tmp.XXXXXX")
    { echo "${state%% *} $digest" && cat "$LOOKUPS.gz"; } >"$new"
    mv "$new" "$NOTE"
}

# Prints a hash of the gzipped paths on its input: which exist, where they lead, and what is in them.
state_of_paths() {
    # ccache has a strong hash of each header that GCC includes, but of only one of nvcc's passes.
    local checksum=cksum each=(xargs --delimiter '\n')
    [[ ! $IS_NVCC ]] || checksum=md5sum
    # These fail for a missing path and for a folder, which is part of the answer.
    gzip --decompress | "${each[@]}" realpath --canonicalize-existing --quiet -- |
        "${each[@]}" $checksum 2>/dev/null | md5sum || true
}
