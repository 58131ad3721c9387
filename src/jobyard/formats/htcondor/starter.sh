# What HTCondor's starter does for a job. POSIX sh, read by the job's own shell.
# Paths are from the project's folder unless they are said to be in the sandbox.
# A path that starts with /// is in HTCondor's scratch folder.
#
# Beside the sandbox are the files that backends/htcondor_delegation.py shares with this script:
#   pid             of the program, for the signal that warns of an eviction
#   evicted         that signal has been sent
#   paused          the program has left a checkpoint, for HTCondor to take before it starts it again
#   output, error   the streams that HTCondor shows meanwhile
set +e
top=$PWD lost= saved= stopped= resumed=
NO_OUTPUT=212 NO_INPUT=213

locate() {
    case $1 in
    ///*) place=$_CONDOR_SCRATCH_DIR/${1#///} ;;
    /*) place=$1 ;;
    *) place=$top/$1 ;;
    esac
}

# SCRATCH SUCCESS_CODE CHECKPOINT_CODE LINE_OF_THE_JOB_AD...
begin() {
    locate "$1"
    work=$place success=$2 again=$3
    case $1 in ///*) is_delegated=1 ;; *) is_delegated= ;; esac
    shift 3
    mkdir -p "$work/sandbox" && cd "$work/sandbox" || exit
    [ ! -e "$work/paused" ] || { resumed=1; rm "$work/paused"; return; }
    printf '%s\n' "$@" >.job.ad || exit
    if [ -r "${_CONDOR_MACHINE_AD:-}" ]; then
        cat "$_CONDOR_MACHINE_AD"
    else
        printf 'Machine = "%s"\nCpus = %s\nMemory = %s\n' "${HOSTNAME:-}" "$JOBYARD_CORES" \
            "$JOBYARD_MEMORY_MB"
    fi >.machine.ad
}

# Adds HTCondor's own ad, less what we have set and what describes Jobyard's wrapper.
add_pool_ad() {
    ours='ClusterId|ProcId|NumJobStarts|RequestCpus|RequestMemory|Jobyard.*|Transfer.*'
    [ -z "$resumed" ] || return 0
    grep -ivE "^($ours|Cmd|Args|Arguments|In|Out|Err) = " "$_CONDOR_JOB_AD" >>.job.ad
}

# ATTRIBUTE of HTCondor's ad, into the variable of that name
read_match() {
    value=$(sed -n "s/^$1 = \"\(.*\)\"\$/\1/p" "$_CONDOR_JOB_AD" | sed 's/\\"/"/g')
    eval "$1=\$value"
}

# FOLDER, in place of the sandbox
enter() { locate "$1"; cd "$place" || exit $NO_INPUT; }

# PATH FOLDER_IN_SANDBOX
take() {
    locate "$1"
    [ -n "$resumed" ] || { mkdir -p "$2" && cp -RLf "$place" "$2"; } || exit $NO_INPUT
}

# PATH, to which HTCondor has downloaded it
take_download() { locate "$1"; [ -n "$resumed" ] || mv "$place" . || exit $NO_INPUT; }

# COMMAND...
fetch() { "$@" || exit $NO_INPUT; }

# PATH
take_program() {
    locate "$1"
    program=$work/sandbox/${1##*/}
    [ -z "$resumed" ] || return 0
    cp -f "$place" "$program" && chmod u+x "$program" || exit $NO_INPUT
}

# PATH
use_program() { locate "$1"; program=$place; [ -x "$program" ] || take_program "$1"; }

# Clocks are coarse and tar restores old times, so inputs get a time that nothing else has.
note_inputs() {
    [ -z "$resumed" ] || { before=$(cat "$work/before"); return; }
    list_inodes >"$work/inodes"
    touch -t 200102030405 "$work/then"
    before=/$(printf '%s/' * .*)
    printf %s "$before" >"$work/before"
    for name in * .*; do [ ! -f "$name" ] || printf './%s\0' "$name"; done |
        xargs -0 touch -r "$work/then"
}

list_inodes() { ls -1Ai | sed 's/^ *//'; }

# An input that is moved over another has the same time as that had.
note_moves() { moved=/$(list_inodes | grep -vxFf "$work/inodes" | sed 's/^[0-9]* //' | tr '\n' /); }

# NAME_IN_SANDBOX, after `note_moves`
is_new() {
    [ -f "$1" ] || return
    case $moved in */"$1"/*) return ;; esac
    case $before in */"$1"/*) [ "./$1" -nt "$work/then" ] || [ "./$1" -ot "$work/then" ] ;; esac
}

# output or error; PATH
stream() { locate "$2"; mkdir -p "${place%/*}/" && ln -f "$work/$1" "$place"; }

# FOLDER, unless HTCondor keeps them; true if an eviction saves too. `keep_state` says what is kept.
use_checkpoints() {
    locate "$1"
    saved=${JOBYARD_SAVED:-$place} saves_on_eviction=$2
    link=${JOBYARD_SAVED:+-l} # HTCondor copies them before the program goes on
    trap stopped=1 TERM
}

# The last checkpoint stays until the next is whole.
save() {
    new=$saved/new
    rm -rf "$new" && mkdir -p "$new/sandbox" && keep_state || return
    [ ! -f "$output" ] || cp $link "$output" "$new/output" || return
    [ ! -f "$error" ] || cp $link "$error" "$new/error" || return
    [ ! -d "$saved/last" ] || { rm -rf "$saved/old" && mv "$saved/last" "$saved/old"; } || return
    mv "$new" "$saved/last" && rm -rf "$saved/old"
}

# PATH_IN_SANDBOX...
keep() {
    for kept do
        [ -e "./$kept" ] || continue
        kept=./$kept
        mkdir -p "$new/sandbox/${kept%/*}" && cp -RLp $link "$kept" "$new/sandbox/${kept%/*}" || return
    done
}

keep_new() {
    note_moves
    for name in * .*; do ! is_new "$name" || keep "$name" || return; done
}

restore() {
    for last in "$saved/last" "$saved/old"; do
        [ -d "$last" ] || continue
        [ ! -d "$last/sandbox" ] || cp -Rpf $link "$last/sandbox/." "$work/sandbox" || exit $NO_INPUT
        [ ! -f "$last/output" ] || cat "$last/output" >"$output"
        [ ! -f "$last/error" ] || [ "$error" = "$output" ] || cat "$last/error" >"$error"
        return
    done
}

is_stopped() { [ -n "$stopped" ] || [ -e "$work/evicted" ]; }

# true (the whole environment) or false; INPUT OUTPUT ERROR, each maybe empty; NAME=VALUE... COMMAND...
run() {
    inherits=$1 input=/dev/null output= error=
    [ -z "$2" ] || { locate "$2"; input=$place; ls -L "$input" >/dev/null || exit $NO_INPUT; }
    [ -z "$3" ] || { empty "$3"; output=$place; }
    [ -z "$4" ] || { empty "$4"; error=$place; }
    shift 4
    [ -z "$saved" ] || [ -n "$resumed" ] || restore
    for name in CUBACORES GOMAXPROCS NUMEXPR_NUM_THREADS OMP_THREAD_LIMIT PYTHON_CPU_COUNT \
        ROOT_MAX_THREADS TF_LOOP_PARALLEL_ITERATIONS TF_NUM_THREADS; do
        set -- "$name=$JOBYARD_CORES" "$@"
    done
    for name in _CONDOR_SCRATCH_DIR TMPDIR TMP TEMP; do set -- "$name=$work/sandbox" "$@"; done
    set -- "_CONDOR_JOB_AD=$work/sandbox/.job.ad" "_CONDOR_MACHINE_AD=$work/sandbox/.machine.ad" "$@"
    set -- "_CONDOR_JOB_IWD=$PWD" BATCH_SYSTEM=HTCondor "$@"
    if ! $inherits; then
        for name in PATH CUDA_VISIBLE_DEVICES JOBYARD_TOKEN JOBYARD_WORKER \
            OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS JULIA_NUM_THREADS \
            X509_USER_PROXY BEARER_TOKEN_FILE _CONDOR_CREDS _CONDOR_CHIRP_CONFIG _CONDOR_SLOT \
            _CONDOR_AssignedGPUs; do
            eval "set -- \${$name+\"$name=\$$name\"} \"\$@\""
        done
        set -- -i "$@"
    fi
    ! is_stopped || exit 143
    while
        { (start "$@" 2>&3 3>&-); status=$?; } 3>&2 2>"$work/said"
        rm -f "$work/pid"
        [ "$status" = "$again" ]
    do
        if save && [ -n "${JOBYARD_SAVED:-}" ]; then : >"$work/paused"; exit "$again"; fi
        ! is_stopped || exit 143
    done
    if is_stopped; then
        [ -z "$saved" ] || ! $saves_on_eviction || save
        exit 143
    fi
    # A job that has failed by itself starts afresh, as its checkpoint may be to blame.
    [ -z "$saved" ] || [ "$status" = "$success" ] || rm -rf "$saved/last" "$saved/old"
    [ -s "$error" ] && last_words=$error || last_words=$output
    [ "$status" = "$success" ] || [ ! -f "$last_words" ] || tail -n 20 "$last_words" >&2
}

empty() {
    locate "$1"
    [ -n "$resumed" ] || { mkdir -p "${place%/*}/" && true >"$place"; } || exit $NO_OUTPUT
}

start() {
    [ -z "$is_delegated" ] || sh -c 'echo $PPID' >"$work/pid"
    [ -z "$output" ] || exec >>"$output"
    [ -z "$error" ] || exec 2>>"$error"
    exec env "$@" <"$input"
}

# PATH_IN_SANDBOX PATH. A file gets its final name only when it is whole.
# It must not keep the time of `note_inputs`, which gzip and mv pass on.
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
        [ ! -e "$work/then" ] || [ "./$1" -nt "$work/then" ] || touch -c "./$1"
        { ln -L "./$1" "$draft" 2>/dev/null || cp "./$1" "$draft"; } && mv -f "$draft" "$place"
    fi || { lost=1; rm -f "$draft"; }
}

# FOLDER [NAME_IN_SANDBOX PATH]...
give_new() {
    note_moves
    for name in * .*; do ! is_new "$name" || give_renamed "$@"; done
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
