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

round() {
    await "go-$1"
    sh /nightly/run/check.sh /nightly "$1" "exit-$1" &
    await "go-$(($1 + 1))"
}

trap 'exit 1' TERM
case $1 in
files) files "$2" ;;
round) round "$2" ;;
esac
exit 0
