#!/bin/sh
# A check's batch job. It runs in the job's folder, where nodes/N is the folder of node N; see cluster.py for the files.
# Arguments: RUNTIME MOUNTS GPUS LEASE, and the number of each round's image. The file image-N has an image's
# reference, and on a second line the path of its converted copy; see slurm_images.py.
# With `shell` and options for srun in the place of those numbers, it enters a running job from outside.
runtime=$1 mounts=$2 gpus=$3 left=$(($4 * 4))
shift 4
script=check.sh

await() {
    # Listing a folder makes NFS look again.
    until ls nodes/0 >/dev/null && [ -e "nodes/0/$1" ]; do
        if [ -s nodes/0/lease ] && read -r seconds <nodes/0/lease; then
            left=$((seconds * 4))
            rm nodes/0/lease
        fi
        [ $((left -= 1)) -gt 0 ] || { rm -rf "$PWD"; exit 1; }
        sleep 0.25
    done
}

on_each_node() {
    srun --export=ALL --nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole --cpu-bind=none --kill-on-bad-exit=1 "$@"
}

# Neither runtime keeps a cache of its own, which would fill the home folder.
convert() (
    # shellcheck disable=SC1090
    . "./login-$1"
    export APPTAINER_CACHEDIR="$PWD/cache" ENROOT_CACHE_PATH="$PWD/cache"
    case $runtime in
    pyxis) enroot import --output new.image "$reference" ;;
    apptainer) apptainer pull --disable-cache new.image "$reference" ;;
    esac && mv new.image "$converted" && rm -rf cache
)

pull() {
    [ ! -e "$1.image" ] || return 0
    { read -r reference && read -r converted; } <"image-$1"
    # Where the file system has no locks, two jobs may both convert, which costs only time.
    { flock 9 2>/dev/null; [ -e "$converted" ] || convert "$1"; } 9>>"$converted.lock" || { echo "$1" >pull-failed; exit 1; }
    # With a hard link, the job outlives a prune.
    ln "$converted" "$1.image" 2>/dev/null || ln -s "$converted" "$1.image"
}

# shellcheck disable=SC2016  # each node expands these
run_round() {
    inside='. "/nightly/enter-$0.sh" && exec sh "/nightly/$2/run/'$script'" "/nightly/$2" "$1" "code-$1"'
    case $runtime in
    pyxis)
        # The container has no name, so pyxis removes it from the node's disk.
        on_each_node --container-image="$PWD/$1.image" --container-mounts="$mounts" --container-writable \
            --container-workdir=/ --no-container-mount-home --no-container-entrypoint \
            sh -c 'exec sh -c "$0" "$@" "$SLURM_NODEID"' "$inside" "$1" "$2"
        ;;
    apptainer)
        [ "$gpus" = 0 ] && nv= || nv=--nv
        # Apptainer's script of the image's variables is hidden, since enter-N.sh sets them.
        : >empty
        on_each_node sh -c '
            tmp=$(mktemp -d) && trap "rm -rf \"\$tmp\"" EXIT && trap "exit 1" TERM && mkdir "$tmp/tmp" || exit
            [ -z "$CUDA_VISIBLE_DEVICES" ] || export APPTAINERENV_CUDA_VISIBLE_DEVICES="$CUDA_VISIBLE_DEVICES"
            apptainer exec --bind "$tmp/tmp:/tmp" "$@" "$SLURM_NODEID"
        ' sh --cleanenv --no-eval --no-mount home,cwd,tmp --no-privs --writable-tmpfs ${nv:+"$nv"} \
            --bind "$mounts,$PWD/empty:/.singularity.d/env/10-docker2singularity.sh" --pwd / \
            "$1.image" sh -c "$inside" "$1" "$2"
        ;;
    esac
}

# A round's codes count only if every node is still there: when one is lost, the others fail through no fault of theirs.
report_round() {
    run_round "$@" || grep -qsv '^0$' nodes/*/"code-$2" || { echo "the container did not run to its end"; return 1; }
    on_each_node true || return 1
    for node in nodes/*/; do
        [ ! -e "$node/code-$2" ] || mv "$node/code-$2" "$node/exit-$2"
    done
}

if [ "$1" = shell ]; then
    shift
    script=shell.sh step=$*
    # shellcheck disable=SC2086  # each option is one word
    on_each_node() { srun $step --overlap --export=ALL --chdir="$PWD" --nodes=1 --ntasks=1 --whole --cpu-bind=none "$@"; }
    run_round 0 0
    exit
fi

trap 'rm -rf nodes login-* cache ./*.image' EXIT
trap 'exit 1' TERM
scontrol show hostnames "$SLURM_JOB_NODELIST" >hosts.new && mv hosts.new hosts
round=0
await go-0
for image; do
    pull "$image"
    (trap - EXIT; report_round "$image" $round || kill $$) &
    await "go-$((round += 1))"
done
