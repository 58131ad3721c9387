# What the layers share. They are POSIX sh, since an image may have no bash.
jobyard_shell=$(command -v bash || command -v sh)

fail() {
    printf 'jobyard: %s\n' "$1" >&2
    exit 1
}

# A node that does not see the project has only a passing copy of its folder.
locate_cache() {
    if [ -z "${JOBYARD_SOFTWARE_CACHE:-}" ]; then
        JOBYARD_SOFTWARE_CACHE=.jobyard/software
        if [ ! -d .jobyard/lease ] && [ -w "${HOME:-}" ]; then
            JOBYARD_SOFTWARE_CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/jobyard/software
        fi
    fi
    case $JOBYARD_SOFTWARE_CACHE in
    /*) ;;
    *) JOBYARD_SOFTWARE_CACHE=$PWD/$JOBYARD_SOFTWARE_CACHE ;;
    esac
    export JOBYARD_SOFTWARE_CACHE
    mkdir -p "$JOBYARD_SOFTWARE_CACHE" || exit
}

# once NAME BUILD: see that the cache has NAME, calling `BUILD FOLDER` if need be.
#
# A conda prefix cannot be renamed. So each build has a folder of its own, and NAME is a link that
# is made when one is whole. That alone keeps half-built ones from use. The lock saves work,
# and lets each tool make one build at a time: two that unpack one package spoil each other's.
once() {
    jobyard_built=$JOBYARD_SOFTWARE_CACHE/$1
    # This project is using it; see eviction.py.
    printf %s "$PWD" 2>/dev/null >"$jobyard_built.use-$(printf %s "$PWD" | cksum | tr ' ' -)" || :
    [ -e "$jobyard_built" ] || (build_unless_built "$1" "$2") || exit
    jobyard_built=$(readlink "$jobyard_built")
}

build_unless_built() {
    link=$JOBYARD_SOFTWARE_CACHE/$1 lock=$JOBYARD_SOFTWARE_CACHE/${1%-*}.lock
    draft=$link-$(od -An -N4 -tx4 /dev/urandom | tr -d ' ')
    here=$(uname -n)/$(readlink /proc/self/ns/pid)
    take_lock
    trap 'tidy 2>/dev/null' EXIT
    trap 'exit 143' HUP INT TERM
    [ ! -e "$link" ] || exit 0
    beat >/dev/null 2>&1 &
    heart=$!
    [ ! -h "$link" ] || rm "$link" # the cache has been moved
    "$2" "$draft" >&2 || exit
    kill -0 $$ || exit # or another job may be deleting the draft
    ln -sn "$draft" "$link" 2>/dev/null || [ -e "$link" ] || fail "cannot make the link $link"
}

beat() {
    trap 'kill $!; exit' TERM
    while kill -0 $$; do
        sleep 5 &
        wait $!
        touch -c "$lock/beat"
    done
}

take_lock() {
    seen= still=0
    until mkdir "$lock" 2>/dev/null; do
        [ ! -e "$link" ] || exit 0
        [ -w "${lock%/*}" ] || fail "cannot write to ${lock%/*}; set JOBYARD_SOFTWARE_CACHE"
        [ -n "$seen" ] || echo "jobyard: waiting for another job's build to end" >&2
        # Silence is timed by this clock alone, as the holder's may differ.
        beat=at$(date -r "$lock/beat" +%s 2>/dev/null)
        if [ "$beat" = "$seen" ]; then still=$((still + 1)); else seen=$beat still=0; fi
        if holder_has_died; then
            theirs=${lock%/*}/$theirs
            [ "$(readlink "${theirs%-*}")" = "$theirs" ] || rm -rf "$theirs"
            rm -rf "$lock"
        elif [ "$still" -gt 120 ]; then
            rm -rf "$lock" || fail "cannot remove the abandoned lock $lock"
            still=0
        else
            sleep 1
        fi
    done
    echo "$$ ${draft##*/} $here" >"$lock/beat"
}

holder_has_died() {
    read -r pid theirs place 2>/dev/null <"$lock/beat" && [ "$place" = "$here" ] &&
        [ -O "$lock" ] && ! kill -0 "$pid" 2>/dev/null
}

tidy() {
    [ "$(readlink "$link")" = "$draft" ] || rm -rf "$draft"
    ! grep -qF " ${draft##*/} " "$lock/beat" || rm -rf "$lock"
    [ -z "${heart:-}" ] || { kill "$heart"; wait "$heart"; }
}
