#!/usr/bin/env bash
# Stands in for a command of Slurm within a batch script. One function for each follows.
#
# The wrapper describes the job in variables that start with JOBYARD_SLURM_:
#   ID, HOST, SCRIPT   the job's number, its node, and the copy of its script
#   NATIVE, NODE       1 if Slurm knows that number; and then Slurm's name for the node
#   PARTS, CORES, TIME NODES:TASKS for each component; all the cores; the limit in seconds, or 0
#   NODES, ORIGINAL    the list of nodes, and the path of the script itself
#   REQUEUE            on, off, or lossy where the job's files would not outlast one
#   WRAPPER, TMP, BIN  the wrapper's process, its folder on the node, and the folder of the stand-ins
jobyard_environment=$(export -p) # our own variables may have the names of some in it
program=${0##*/} tmp=${JOBYARD_SLURM_TMP:-}

main() {
    local own=${JOBYARD_SLURM_ID:-}
    # Another job, which the script has submitted, inherits its PATH.
    [[ -n $own && ${SLURM_JOB_ID:-$own} = "$own" ]] || real "$@"
    case ${1:-} in
    -V | --version | -h | --help | --usage) # a script may be asking whether Slurm is here
        ! find_real || real "$@"
        echo "$program: this is Jobyard's stand-in." >&2
        exit 1 ;;
    esac
    "stand_in_for_$program" "$@"
}

is_native() { [[ $JOBYARD_SLURM_NATIVE = 1 ]]; }

is_on_first_node() { [[ $(uname -n) = "$JOBYARD_SLURM_HOST" ]]; }

is_own_id() {
    [[ $1 = "$JOBYARD_SLURM_ID" || $1 = "${SLURM_ARRAY_JOB_ID:-}_${SLURM_ARRAY_TASK_ID:-}" ]]
}

# Whether the text holds a number that Jobyard has given, and Slurm does not know.
has_unknown_id() {
    local ids=${SLURM_ARRAY_JOB_ID:-none}
    is_native || ids+="|$JOBYARD_SLURM_ID"
    [[ $1 =~ (^|[^0-9])($ids)([^0-9]|$) ]]
}

find_real() {
    local path
    while IFS= read -r path; do
        [[ $path -ef $0 || $path = */.jobyard/* ]] || { real_path=$path; return; }
    done < <(type -aP "$program")
    return 1
}

real() {
    find_real || refuse "this needs Slurm, which is not here. Run with --on slurm."
    hand_over "$real_path" "$@"
}

hand_over() {
    eval "$jobyard_environment" 2>/dev/null
    exec "$@"
}

# SIGNAL: a task on another node needs a step of its own to get there.
tell_wrapper() {
    if is_on_first_node; then
        kill -s "$1" "$JOBYARD_SLURM_WRAPPER"
        return
    fi
    local name
    for name in ${!SLURM_@} ${!SRUN_@}; do # they describe the caller's step
        [[ $name = SLURM_CONF* || $name = SLURM_JWT ]] || unset "$name"
    done
    program=srun find_real && "$real_path" --jobid="$JOBYARD_SLURM_ID" --overlap --mem=0 --gres=none \
        --nodes=1 --ntasks=1 --cpus-per-task=1 --nodelist="$JOBYARD_SLURM_NODE" \
        /bin/sh -c "kill -s $1 $JOBYARD_SLURM_WRAPPER" </dev/null && return
    program=scancel find_real && "$real_path" "$JOBYARD_SLURM_ID" # or it might count as done
    return 1
}

# Fails the whole job, since a script may not look at our status, and would then count as done.
refuse() {
    if [[ -d $tmp ]] && is_on_first_node; then
        echo "$program: $*" >>"$tmp/failure"
        tell_wrapper PROF && sleep 5 # the script is being ended, and should get no further
    else
        echo "$program: $*" >&2
    fi
    exit 2
}
