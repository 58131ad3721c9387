# What HTCondor's starter does for a job. POSIX sh, read by the job's own shell.
# Paths are from the project's folder unless they are said to be in the sandbox.
set +e
top=$PWD lost=
NO_OUTPUT=212 NO_INPUT=213

locate() { case $1 in /*) place=$1 ;; *) place=$top/$1 ;; esac; }

# SCRATCH SUCCESS_CODE CHECKPOINT_CODE LINE_OF_THE_JOB_AD...
begin() {
    locate "$1"
    work=$place success=$2 again=$3
    shift 3
    mkdir -p "$work/sandbox" && printf '%s\n' "$@" >"$work/sandbox/.job.ad" || exit
    cd "$work/sandbox" || exit
    if [ -r "${_CONDOR_MACHINE_AD:-}" ]; then
        cat "$_CONDOR_MACHINE_AD"
    else
        printf 'Machine = "%s"\nCpus = %s\nMemory = %s\n' "${HOSTNAME:-}" "$JOBYARD_CORES" \
            "$JOBYARD_MEMORY_MB"
    fi >.machine.ad
}

# FOLDER, in place of the sandbox
enter() { locate "$1"; cd "$place" || exit $NO_INPUT; }

# PATH FOLDER_IN_SANDBOX
take() { locate "$1"; mkdir -p "$2" && cp -RLf "$place" "$2" || exit $NO_INPUT; }

# COMMAND...
fetch() { "$@" || exit $NO_INPUT; }

# PATH
take_program() {
    locate "$1"
    program=$work/sandbox/${1##*/}
    cp -f "$place" "$program" && chmod u+x "$program" || exit $NO_INPUT
}

# PATH
use_program() { locate "$1"; program=$place; [ -x "$program" ] || take_program "$1"; }

# Clocks are coarse and tar restores old times, so inputs get a time that nothing else has.
note_inputs() {
    touch -t 200102030405 "$work/then"
    before=/$(printf '%s/' * .*)
    for name in * .*; do [ ! -f "$name" ] || printf './%s\0' "$name"; done |
        xargs -0 touch -r "$work/then"
}

# true (the whole environment) or false; INPUT OUTPUT ERROR, each maybe empty; NAME=VALUE... COMMAND...
run() {
    inherits=$1 input=/dev/null output= error=
    [ -z "$2" ] || { locate "$2"; input=$place; ls -L "$input" >/dev/null || exit $NO_INPUT; }
    [ -z "$3" ] || { empty "$3"; output=$place; }
    [ -z "$4" ] || { empty "$4"; error=$place; }
    shift 4
    for name in _CONDOR_SCRATCH_DIR TMPDIR TMP TEMP; do set -- "$name=$work/sandbox" "$@"; done
    set -- "_CONDOR_JOB_AD=$work/sandbox/.job.ad" "_CONDOR_MACHINE_AD=$work/sandbox/.machine.ad" "$@"
    set -- "_CONDOR_JOB_IWD=$PWD" BATCH_SYSTEM=HTCondor "$@"
    if ! $inherits; then
        for name in PATH CUDA_VISIBLE_DEVICES JOBYARD_TOKEN JOBYARD_WORKER \
            OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS JULIA_NUM_THREADS \
            X509_USER_PROXY BEARER_TOKEN_FILE _CONDOR_CREDS; do
            eval "set -- \${$name+\"$name=\$$name\"} \"\$@\""
        done
        set -- -i "$@"
    fi
    while
        { (start "$@" 2>&3 3>&-); status=$?; } 3>&2 2>"$work/said"
        [ "$status" = "$again" ]
    do :; done
    [ -s "$error" ] && last_words=$error || last_words=$output
    [ "$status" = "$success" ] || [ ! -f "$last_words" ] || tail -n 20 "$last_words" >&2
}

empty() { locate "$1"; mkdir -p "${place%/*}/" && true >"$place" || exit $NO_OUTPUT; }

start() {
    [ -z "$output" ] || exec >>"$output"
    [ -z "$error" ] || exec 2>>"$error"
    exec env "$@" <"$input"
}

# PATH_IN_SANDBOX PATH. A file gets its final name only when it is whole.
give() {
    locate "$2"
    draft=${place%/*}/.jobyard-$JOBYARD_TOKEN
    if ! mkdir -p "${place%/*}/"; then
        false
    elif [ -d "./$1" ]; then
        mkdir -p "$place" && cp -RLf "./$1/." "$place"
    elif [ -e "$place" ] && [ ! -f "$place" ]; then
        cp "./$1" "$place"
    else
        { ln -L "./$1" "$draft" 2>/dev/null || cp "./$1" "$draft"; } && mv -f "$draft" "$place"
    fi || { lost=1; rm -f "$draft"; }
}

# FOLDER [NAME_IN_SANDBOX PATH]...
give_new() {
    for name in * .*; do
        [ -f "$name" ] || continue
        case $before in */"$name"/*)
            [ "./$name" -nt "$work/then" ] || [ "./$name" -ot "$work/then" ] || continue
        esac
        give_renamed "$@"
    done
}

give_renamed() {
    home=$1/$name
    shift
    while [ $# -gt 0 ]; do
        [ "$1" != "$name" ] || home=$2
        shift 2
    done
    give "$name" "$home"
}

finish() {
    # HTCondor would hold a job that crashed for its missing output, and so hide the crash.
    [ -z "$lost" ] || [ "$status" != "$success" ] || exit $NO_OUTPUT
    # A shell turns its child's signal into an exit code, but it also says so.
    if [ "$status" -gt 128 ] && [ -s "$work/said" ]; then
        ulimit -c 0
        kill -$((status - 128)) $$
    fi
    exit "$status"
}
