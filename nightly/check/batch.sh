#!/bin/sh
# A check's batch job. It runs in the job's folder, where nodes/N is the folder of node N; see cluster.py for the files.
# Arguments: RUNTIME MOUNTS GPUS LEASE, and the number of each round's image. The file image-N has an image's
# reference, and on a second line its working directory.
runtime=$1 mounts=$2 gpus=$3 left=$(($4 * 4))
shift 4
trap 'rm -rf nodes login-* ./*.sif' EXIT
trap 'exit 1' TERM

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

# shellcheck disable=SC2016  # the inner shell expands these, so that only the pull sees the login
pull() {
    { read -r reference && read -r workdir; } <"image-$1"
    [ ! -e "pulled-$1" ] || return 0
    case $runtime in
    pyxis) on_each_node --container-image="$reference" --container-name="nightly-$SLURM_JOB_ID-$1" sh -c : ;;
    apptainer) sh -c '. "./login-$0"; exec apptainer pull "$0.sif" "$1"' "$1" "$reference" ;;
    esac || { echo "$1" >pull-failed; exit 1; }
    : >"pulled-$1"
}

# shellcheck disable=SC2016  # each node expands these
run_round() {
    case $runtime in
    pyxis)
        on_each_node --container-name="nightly-$SLURM_JOB_ID-$1" --container-mounts="$mounts" --container-writable \
            --container-workdir="$workdir" --no-container-mount-home --no-container-entrypoint \
            sh -c 'exec sh "/nightly/$SLURM_NODEID/run/check.sh" "/nightly/$SLURM_NODEID" "$0" "code-$0"' "$2"
        ;;
    apptainer)
        [ "$gpus" = 0 ] && nv= || nv=--nv
        on_each_node sh -c '
            tmp=$(mktemp -d) && trap "rm -rf \"\$tmp\"" EXIT && trap "exit 1" TERM && mkdir "$tmp/tmp" || exit
            [ -z "$CUDA_VISIBLE_DEVICES" ] || export APPTAINERENV_CUDA_VISIBLE_DEVICES="$CUDA_VISIBLE_DEVICES"
            apptainer exec --bind "$tmp/tmp:/tmp" "$@" sh "/nightly/$SLURM_NODEID/run/check.sh" "/nightly/$SLURM_NODEID" "$0" "code-$0"
        ' "$2" --cleanenv --no-eval --no-mount home,cwd,tmp --no-privs --writable-tmpfs ${nv:+"$nv"} \
            --bind "$mounts" --pwd "$workdir" "$1.sif"
        ;;
    esac
}

# A round's codes count only if every node is still there: when one is lost, the others fail through no fault of theirs.
report_round() {
    run_round "$@" || grep -qsv '^0$' nodes/*/"code-$2" || { echo "the container did not run to its end"; return 1; }
    on_each_node true || return 1
    for node in nodes/*; do
        [ ! -e "$node/code-$2" ] || mv "$node/code-$2" "$node/exit-$2"
    done
}

scontrol show hostnames "$SLURM_JOB_NODELIST" >hosts.new && mv hosts.new hosts
round=0
await go-0
for image; do
    pull "$image"
    (trap - EXIT; report_round "$image" $round || kill $$) &
    await "go-$((round += 1))"
done
