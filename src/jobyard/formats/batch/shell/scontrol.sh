stand_in_for_scontrol() {
    local words=("$@") gap=$'\n   '
    while [[ ${1:-} = -* ]]; do
        [[ $1 != -o && $1 != --oneliner ]] || gap=' '
        shift
    done
    local id=${2:-}
    id=${id#[Jj]ob*=}
    if [[ $1 = requeue ]] && (($# == 2)) && is_own_id "$id"; then requeue; fi
    local own="[ =,]$JOBYARD_SLURM_ID[ ,]"
    if [[ $1 = requeue* ]] && { [[ "$* " =~ $own ]] || has_unknown_id "$*"; }; then
        refuse "Jobyard can only requeue this job itself, with no hold." \
            "Use \`scontrol requeue \$SLURM_JOB_ID\`."
    fi
    if [[ "$1 $2" = 'write batch_script' ]] && is_own_id "${3:-}"; then # Slurm has only the worker's
        [[ ${4:-} != - ]] || exec cat "$JOBYARD_SLURM_SCRIPT"
        exec cat "$JOBYARD_SLURM_SCRIPT" >"${4:-slurm-$3.sh}"
    fi
    ! is_native || real "${words[@]}"
    case "$1 $2" in
    'show hostname' | 'show hostnames')
        list_hosts "${3:-${SLURM_JOB_NODELIST:-$JOBYARD_SLURM_NODES}}"
        exit ;;
    'show job' | 'show jobid')
        ! is_own_id "${3:-}" || show_job ;;
    'show job='* | 'show jobid='*)
        ! is_own_id "${2#*=}" || show_job ;;
    esac
    if ! has_unknown_id "$*" && find_real; then real "${words[@]}"; fi
    [[ $1 = show ]] || refuse "\`$1\` needs an allocation from Slurm. Run with --on slurm."
    echo "scontrol: \`show $2\` needs an allocation from Slurm." >&2
    exit 1
}

requeue() {
    case $JOBYARD_SLURM_REQUEUE in
    off)
        echo "scontrol: --no-requeue forbids that for job $JOBYARD_SLURM_ID." >&2
        exit 1 ;;
    lossy)
        refuse "after a requeue, what the script has saved on this node would be gone." \
            "Use a site that shares your files." ;;
    esac
    tell_wrapper VTALRM
    exit
}

show_job() {
    local seconds=$JOBYARD_SLURM_TIME limit=UNLIMITED
    ((seconds == 0)) ||
        printf -v limit %02d:%02d:%02d $((seconds % 86400 / 3600)) $((seconds / 60 % 60)) $((seconds % 60))
    ((seconds < 86400)) || limit=$((seconds / 86400))-$limit
    printf %s "JobId=$JOBYARD_SLURM_ID JobName=$SLURM_JOB_NAME" \
        "${gap}JobState=RUNNING Restarts=${SLURM_RESTART_COUNT:-0} TimeLimit=$limit" \
        "${gap}NodeList=$JOBYARD_SLURM_NODES" \
        "${gap}NumNodes=$SLURM_JOB_NUM_NODES NumCPUs=$JOBYARD_SLURM_CORES" \
        "${gap}Command=$JOBYARD_SLURM_ORIGINAL" $'\n'
    exit 0
}

# LIST: such as login,gpu[01-04,7]-ib.
list_hosts() {
    local rest=$1 item='^[, ]*(([^][, ]|\[[^][]*\])+)(.*)$'
    while [[ $rest =~ $item ]]; do
        rest=${BASH_REMATCH[3]}
        expand_host "${BASH_REMATCH[1]}"
    done
    [[ $rest != *[^,\ ]* ]] || bad_list
}

expand_host() {
    [[ $1 = *\[* ]] || { printf '%s\n' "$1"; return; }
    local before=${1%%\[*} inside=${1#*\[} after=${1#*\]} ranges range first last n padded
    IFS=, read -ra ranges <<<"${inside%%\]*}"
    for range in "${ranges[@]}"; do
        [[ $range =~ ^[0-9]+(-[0-9]+)?$ ]] || bad_list
        first=${range%-*} last=${range#*-}
        for ((n = 10#$first; n <= 10#$last; n++)); do
            printf -v padded "%0${#first}d" "$n"
            expand_host "$before$padded$after"
        done
    done
}

bad_list() {
    echo "scontrol: that is not a list of hosts." >&2
    exit 1
}
