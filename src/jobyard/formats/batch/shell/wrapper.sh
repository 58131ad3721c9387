# Functions for the shell that starts a batch script and waits for it. It has set -euo pipefail.
jobyard_timer= jobyard_request= jobyard_requeue_code= jobyard_tmp=

# NAME [DIGEST]: the job's record will say that it ran with this value.
expect_variable() {
    local found
    if [[ -n ${!1+set} ]]; then
        [[ -n ${2:-} ]] || return 0
        found=$(printf %s "$1=${!1}" | { sha256sum || shasum -a 256; } 2>/dev/null) || return 0
        [[ $found != "$2"* ]] || return 0
    fi
    echo "The script reads $1, and its value has not reached this node." \
        "Send it with --export=ALL,$1=\"\$$1\", or unset it before \`jobyard run\`." >&2
    exit 2
}

# [NAME...]: prints commands that leave only these variables, the job's own, and a fresh login's.
login_environment() {
    local name kept
    kept="^($(IFS='|'; echo "_|$*${1:+|}")SLURMD?_.*|SRUN_.*|JOBYARD_.*|.*_VISIBLE_DEVICES|.*_THREADS"
    kept+='|DW_.*|TMPDIR|PWD|OLDPWD|SHLVL|SHELLOPTS|BASHOPTS)$'
    for name in $(compgen -e); do
        [[ $name =~ $kept ]] || echo "unset $name"
    done
    env -i HOME="${HOME:-/}" USER="$(id -un)" LOGNAME="$(id -un)" PATH=/usr/local/bin:/usr/bin:/bin \
        "$BASH" --login -c '
        for name in $(compgen -e); do
            [[ $name =~ $0 ]] || printf "export %s=%q\n" "$name" "${!name}"
        done >&3
        export -pf >&3' "$kept" 3>&1 >&2 </dev/null
}

# FOLDER CODE: the stand-ins reach this shell by signals that nothing else uses.
use_stand_ins() {
    jobyard_requeue_code=$2
    jobyard_tmp=$(mktemp -d 2>/dev/null || mktemp -d /tmp/jobyard.XXXXXX)
    trap 'rm -rf -- "$jobyard_tmp"' EXIT
    trap 'jobyard_request=${jobyard_request:-requeue}' VTALRM
    trap 'jobyard_request=fail' PROF
    export JOBYARD_SLURM_BIN=$PWD/$1 JOBYARD_SLURM_TMP=$jobyard_tmp JOBYARD_SLURM_WRAPPER=$$
    export JOBYARD_SLURM_ID=$SLURM_JOB_ID JOBYARD_SLURM_SCRIPT=$jobyard_script
    export JOBYARD_SLURM_HOST=$(uname -n)
    if [[ $JOBYARD_SLURM_BIN = *:* ]]; then # PATH cannot hold a colon
        ln -s "$JOBYARD_SLURM_BIN" "$jobyard_tmp/bin"
        JOBYARD_SLURM_BIN=$jobyard_tmp/bin
    fi
    export PATH=$JOBYARD_SLURM_BIN:$PATH
    # A requeue that is missed would count as done, so this one outlasts a new PATH.
    scontrol() { PATH=${JOBYARD_SLURM_BIN:-}:$PATH command scontrol "$@"; }
    export -f scontrol
}

make_folder_of() { mkdir -p -- "${1%/*}/"; }

# FILE: it has a number in its name that is the same for all attempts.
keep_earlier() {
    local n=1
    [[ -f $1 && -s $1 ]] || return 0
    while [[ -e $1.~$n~ ]]; do n=$((n + 1)); done
    mv -- "$1" "$1.~$n~"
}

# A worker signals the job's whole process group, and ends what is left of it. Its stand-in does not.
has_worker() { kill -0 -- -$$ 2>/dev/null; }

start_script() {
    trap 'has_worker || kill "$jobyard_pid" 2>/dev/null || :' TERM
    (
        trap - INT QUIT # which & would have it ignore
        [[ -z $jobyard_tmp ]] || echo "${BASHPID:-$(exec sh -c 'echo $PPID')}" >"$jobyard_tmp/script"
        exec "$@"
    ) <&0 &
    jobyard_pid=$!
}

# SIGNAL script|steps BEFORE [LIMIT]: with no limit, in seconds, Slurm is asked for it.
send_signal() {
    (
        local left=${4:-} clock='^(([0-9]+)-)?(([0-9]+):)?([0-9]+):([0-9]+)$'
        trap 'kill $! 2>/dev/null; exit' TERM
        if [[ -z $left ]]; then
            [[ $(squeue -hj "$SLURM_JOB_ID" -o %L | head -n 1) =~ $clock ]] || exit
            local part=("${BASH_REMATCH[@]/#/10#0}")
            left=$((((${part[2]} * 24 + ${part[4]}) * 60 + ${part[5]}) * 60 + ${part[6]}))
        fi
        sleep $((left > $3 + 2 ? left - $3 : 2)) & # a script needs a moment to set its traps
        wait $!
        if [[ $2 = script ]]; then kill -s "$1" "$jobyard_pid"; else scancel -s "$1" "$SLURM_JOB_ID"; fi
    ) </dev/null &>/dev/null &
    jobyard_timer=$!
}

# [ERROR_FILE]: exits as the script did. After a failure, the log gets the end of that file.
await_script() {
    local status=0
    set +e
    while [[ -z $jobyard_request ]] && kill -0 "$jobyard_pid" 2>/dev/null; do
        wait "$jobyard_pid" # which any trap cuts short
    done
    [[ -n $jobyard_request ]] || wait "$jobyard_pid" || status=$?
    [[ -z $jobyard_timer ]] || kill "$jobyard_timer" 2>/dev/null
    case $jobyard_request in
    requeue)
        sleep 0.2 # as under Slurm, the rest of a trap has a moment
        end_script
        exit "$jobyard_requeue_code" ;;
    fail)
        end_script
        cat "$jobyard_tmp/failure" >&2
        exit 2 ;;
    esac
    if [[ $status = "$jobyard_requeue_code" ]]; then
        echo "The script's exit code was $status, which Jobyard keeps for a requeue." >&2
        status=1
    fi
    [[ $status = 0 || -z ${1:-} ]] || tail -v -n 9 -- "$1"
    exit "$status"
}

end_script() {
    if has_worker; then return; fi
    kill "$jobyard_pid"
    for _ in {1..25}; do
        kill -0 "$jobyard_pid" || return
        sleep 0.2
    done
    kill -KILL "$jobyard_pid"
} 2>/dev/null
