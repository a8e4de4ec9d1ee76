# shellcheck shell=sh
# The commands of a check's pod; see cluster.py for the files. The first argument says which container this is.

# Lends the pod the tools that the image may lack: we copy files through it, and it keeps the time.
files() {
    for tool in cat ls mkdir mkfifo rm sleep stat tail tar; do
        command -v $tool >/dev/null || exit 127
    done
    umask 0
    [ -p tick ] || mkfifo tick
    ticks=$(($1 * 4))
    while :; do
        if [ -s lease ] && read -r seconds <lease; then
            ticks=$((seconds * 4))
            rm lease
        fi
        [ $((ticks -= 1)) -gt 0 ] || : >abandoned
        echo 1<>tick
        sleep 0.25
    done
}

# A round has only the shell's builtins, so it waits by reading from a pipe.
await() {
    until [ -e "/nightly/$1" ]; do
        [ ! -e /nightly/abandoned ] || exit 1
        read -r _ </nightly/tick
    done 2>/dev/null
}

# Takes the number of each round's image. It runs the next round, and those that follow in the same image. Then it waits
# to be replaced by a container of another image.
rounds() {
    round=0 mine=
    for image; do
        if [ ! -e "/nightly/log-$round" ]; then
            [ "$image" = "${mine:=$image}" ] || break
            await "go-$round"
            sh /nightly/run/check.sh /nightly "$round" "exit-$round" &
        fi
        round=$((round + 1))
    done
    await never
}

trap 'exit 1' TERM
case ${1:-} in
files) files "$2" ;;
rounds) shift && rounds "$@" ;;
esac
exit 0
