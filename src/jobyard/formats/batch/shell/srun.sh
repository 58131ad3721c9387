# Options that say where a step runs, which changes nothing when there is one machine.
srun_values=' account acctg-freq accel-bind comment constraint core-spec cores-per-socket cpu-bind
    cpu_bind cpu-freq cpus-per-gpu distribution exclude extra-node-info gpu-bind gpu-freq gpus
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint licenses mail-type mail-user mem
    mem-bind mem_bind mem-per-cpu mem-per-gpu mincpus msg-timeout network nodefile nodelist
    ntasks-per-core ntasks-per-socket partition power prefer priority profile qos reservation
    slurmd-debug sockets-per-node switches thread-spec threads threads-per-core time-min tmp
    tres-bind wckey '
srun_switches=' contiguous disable-status immediate nice no-kill overcommit oversubscribe preserve-env
    propagate pty quiet quit-on-interrupt resv-ports spread-job unbuffered use-min-nodes verbose whole '
# Those that are carried out.
srun_own_values=' chdir cpus-per-task error export het-group input job-name mpi nodes ntasks
    ntasks-per-node open-mode output relative time wait '
srun_own_switches=' exact exclusive kill-on-bad-exit label overlap '
# And some that are not, so that no other is taken for an abbreviation of them.
srun_others=' bcast begin container dependency epilog jobid multi-prog ntasks-per-gpu prolog signal
    task-epilog task-prolog test-only '
srun_letters=' A:account B:extra-node-info C:constraint c:cpus-per-task D:chdir E:preserve-env e:error
    F:nodefile G:gpus I:immediate i:input J:job-name K:kill-on-bad-exit k:no-kill L:licenses l:label
    m:distribution N:nodes n:ntasks O:overcommit o:output p:partition Q:quiet q:qos r:relative
    S:core-spec s:oversubscribe T:threads t:time u:unbuffered v:verbose W:wait w:nodelist
    X:disable-status x:exclude '

# Starts each task on this machine, in a process group of its own.
stand_in_for_srun() {
    ! is_native || real "$@"
    local command nodes= tasks= per_node= cores= first_node=0 component=0 folder= limit=
    local exports=${SLURM_EXPORT_ENV:-ALL} input=all output= error= append= step_name=
    local label= kills= waits= overlaps= mpi= rank step=0 pids=() slots=() helpers=()
    read_step_options "$@"
    count_tasks
    [[ ${mpi:-none} = none || $tasks = 1 ]] ||
        refuse "--mpi=$mpi needs Slurm. Use mpirun, or run with --on slurm."
    trap end_step EXIT
    [[ -z $waits || -n $overlaps ]] || take_cores
    number_step
    [[ -z $folder ]] || CDPATH= cd -- "$folder" || exit 1
    start_tasks
    await_tasks
}

read_step_options() {
    local name value given word
    while [[ ${1:-} = -?* ]]; do
        word=$1
        shift
        [[ $word != -- ]] || break
        if [[ $word = --* ]]; then
            name=${word#--} given=
            [[ $name != *=* ]] || given=1 value=${name#*=} name=${name%%=*}
            full_option_name
        else
            [[ $srun_letters =~ [[:space:]]"${word:1:1}":([a-z-]+) ]] || refuse_option "${word:0:2}"
            name=${BASH_REMATCH[1]} value=${word:2} given=${word:2}
            if [[ -n $given && $word != -[IKk]* ]] && is_among "$srun_switches$srun_own_switches"; then
                set -- "-$given" "$@" # as in -ul
                given=
            fi
        fi
        if [[ -z $given ]] && is_among "$srun_values$srun_own_values"; then
            (($#)) || refuse "--$name needs a value."
            value=$1
            shift
        elif [[ -z $given ]]; then
            value=
        fi
        apply_step_option
    done
    (($#)) || refuse "there is no command to run."
    for word; do
        [[ $word != : ]] || refuse "a heterogeneous step needs Slurm. Run with --on slurm."
    done
    command=("$@")
}

is_among() { [[ $1 = *[[:space:]]"$name"[[:space:]]* ]]; }

refuse_option() { refuse "$1 needs Slurm, or is no option. Run with --on slurm."; }

full_option_name() {
    local all=$srun_values$srun_switches$srun_own_values$srun_own_switches$srun_others one found=()
    [[ $name != tasks-per-node ]] || name=ntasks-per-node
    is_among "$all" && return
    for one in $all; do [[ $one != "$name"* ]] || found+=("$one"); done
    ((${#found[@]} != 1)) || name=${found[0]}
}

apply_step_option() {
    [[ $name != nodes ]] || value=${value%%-*}
    case $name in
    nodes | ntasks | ntasks-per-node | cpus-per-task)
        [[ $value =~ ^[1-9][0-9]{0,5}$ ]] || refuse "--$name needs a number, not '$value'." ;;
    relative | het-group)
        [[ $value =~ ^(0|[1-9][0-9]{0,5})$ ]] || refuse_option "--$name=$value" ;;
    esac
    case $name in
    nodes) nodes=$value ;;
    ntasks) tasks=$value ;;
    ntasks-per-node) per_node=$value ;;
    cpus-per-task) cores=$value ;;
    relative) first_node=$value ;;
    het-group) component=$value ;;
    chdir) folder=$value ;;
    export) exports=$value ;;
    input) input=$value ;;
    output) output=$value ;;
    error) error=$value ;;
    open-mode) [[ $value != [Aa]* ]] || append=1 ;;
    job-name) step_name=$value ;;
    mpi) mpi=$value ;;
    time) read_step_limit ;;
    wait) [[ $value = 0 ]] || refuse_option "--wait=$value" ;;
    label) label=1 ;;
    kill-on-bad-exit) [[ $value = 0 ]] || kills=1 ;;
    exact | exclusive) waits=1 ;;
    overlap) overlaps=1 ;;
    *) is_among "$srun_values$srun_switches" || refuse_option "--$name" ;;
    esac
}

read_step_limit() {
    [[ $value =~ ^(([0-9]+)-)?([0-9]+)(:([0-9]+))?(:([0-9]+))?$ ]] ||
        refuse "'$value' is not a time limit."
    local part=("${BASH_REMATCH[@]/#/10#0}")
    if [[ $value = *-* || $value = *:*:* ]]; then
        limit=$((((${part[2]} * 24 + ${part[3]}) * 60 + ${part[5]}) * 60 + ${part[7]}))
    else
        limit=$((${part[3]} * 60 + ${part[5]}))
    fi
    limit=$(((limit + 59) / 60 * 60)) # Slurm counts in minutes
}

# The job's number of tasks, if it gave one, comes before the default of one for each node.
count_tasks() {
    local parts=($JOBYARD_SLURM_PARTS) of_job=${SLURM_NTASKS:-}
    ((component < ${#parts[@]})) || refuse "the job has no component $component."
    ((component == 0)) || of_job=${parts[component]#*:}
    nodes=${nodes:-${parts[component]%:*}}
    if [[ -n $per_node && $of_job = 1 ]]; then of_job=; fi
    tasks=${tasks:-${of_job:-$((nodes * ${per_node:-1}))}}
    ((nodes <= tasks)) || nodes=$tasks
}

# `last` only says where to start looking.
number_step() {
    read -r step 2>/dev/null <"$tmp/last"
    step=${step:-0}
    set -C
    until { : >"$tmp/step.$step"; } 2>/dev/null; do
        [[ -d $tmp ]] || exit 1
        step=$((step + 1))
    done
    set +C
    echo "$step" >"$tmp/last"
}

# Waits until the steps that also take their own cores leave enough.
take_cores() {
    local wanted=$((tasks * ${cores:-${SLURM_CPUS_PER_TASK:-1}})) core
    ((wanted <= JOBYARD_SLURM_CORES)) || wanted=$JOBYARD_SLURM_CORES
    set -C
    until { : >"$tmp/turn"; } 2>/dev/null; do [[ -d $tmp ]] || exit 1; sleep 0.$((RANDOM % 5 + 1)); done
    slots=("$tmp/turn")
    while :; do
        for ((core = 0; core < JOBYARD_SLURM_CORES && ${#slots[@]} <= wanted; core++)); do
            if { : >"$tmp/core.$core"; } 2>/dev/null; then slots+=("$tmp/core.$core"); fi
        done
        ((${#slots[@]} <= wanted)) || break
        [[ -d $tmp ]] || exit 1
        sleep 0.1
    done
    set +C
    slots=("${slots[@]:1}")
    rm -f "$tmp/turn"
}

start_tasks() {
    local per=$(((tasks + nodes - 1) / nodes)) signal pipes=() file
    if [[ $input = all && /dev/stdin -ef /dev/null ]]; then input=none; fi
    for ((rank = 0; rank < tasks; rank++)); do
        if [[ $input = all ]] && ((tasks > 1)); then pipes+=("$tmp/input.$step.$rank"); fi
        for file in "$output" "$error"; do
            [[ -z $append && -n $file && $file != all && $file != none ]] || continue
            name_file "$file"
            : >"$file" || exit 1
        done
    done
    ((${#pipes[@]} == 0)) || mkfifo "${pipes[@]}"
    for signal in HUP INT QUIT TERM USR1 USR2; do
        trap "woken=1; signal_tasks $signal" $signal
    done
    set -m
    for ((rank = 0; rank < tasks; rank++)); do
        run_task <&0 &
        pids+=($!)
        : >"$tmp/task.$!"
    done
    if ((${#pipes[@]})); then # every task reads all of the input
        (trap '' PIPE; exec tee "${pipes[@]}") <&0 &>/dev/null &
        helpers+=($!)
    fi
    if ((${limit:-0})); then
        (sleep "$limit"; signal_tasks TERM; sleep 5; signal_tasks KILL) &>/dev/null &
        helpers+=($!)
    fi
    set +m
}

# PATTERN: sets `file`, for the task of that `rank`.
name_file() {
    local rest=$1 symbol='^([^%]*)%([0-9]{0,2})(.)(.*)$' word id=$JOBYARD_SLURM_ID
    file=
    [[ $rest != *\\* ]] || { file=${rest//\\/}; return; }
    while [[ $rest =~ $symbol ]]; do
        file+=${BASH_REMATCH[1]} rest=${BASH_REMATCH[4]}
        case ${BASH_REMATCH[3]} in
        %) word=% ;;
        A) word=${SLURM_ARRAY_JOB_ID:-$id} ;;
        a) word=${SLURM_ARRAY_TASK_ID:-4294967294} ;;
        J) word=$id.$step ;;
        j) word=$id ;;
        N) word=${JOBYARD_SLURM_HOST%%.*} ;;
        n) word=$((rank / per)) ;;
        s) word=$step ;;
        t) word=$rank ;;
        u) word=$(id -un) ;;
        x) word=${step_name:-$SLURM_JOB_NAME} ;;
        *) word=%${BASH_REMATCH[2]}${BASH_REMATCH[3]} ;;
        esac
        [[ ${BASH_REMATCH[3]} != [Aajnst] ]] || printf -v word "%0${BASH_REMATCH[2]}d" "$word"
        file+=$word
    done
    file+=$rest
}

run_task() {
    trap - EXIT
    case $input in
    all) ((tasks == 1)) || exec <"$tmp/input.$step.$rank" ;;
    "$rank") ;;
    none | [0-9] | [0-9][0-9] | [0-9][0-9][0-9]) exec </dev/null ;;
    *) name_file "$input"; exec <"$file" || exit 1 ;;
    esac
    case $output in
    '' | all) ;;
    none) exec >/dev/null ;;
    *) name_file "$output"; exec >>"$file" || exit 1 ;;
    esac
    case ${error:-$output} in
    '' | all) ;;
    none) exec 2>/dev/null ;;
    *) name_file "${error:-$output}"; exec 2>>"$file" || exit 1 ;;
    esac
    local program
    program=$(type -P -- "${command[0]}") || program=${command[0]}
    [[ $program = */* || ! -x $program ]] || program=./$program
    local start=(env)
    choose_variables
    start+=(SLURM_PROCID=$rank SLURM_LOCALID=$((rank % per)) SLURM_NODEID=$((first_node + rank / per)))
    start+=(SLURM_NTASKS=$tasks SLURM_NPROCS=$tasks SLURM_NNODES=$nodes SLURM_STEP_NUM_TASKS=$tasks)
    [[ -z $cores ]] || start+=(SLURM_CPUS_PER_TASK=$cores)
    [[ $program != *=* ]] || start+=("$BASH" -c 'exec "$0" "$@"') # env would take it for a variable
    start+=("$program" "${command[@]:1}")
    [[ -n $label ]] || hand_over "${start[@]}"
    local last=$((tasks - 1)) prefix
    printf -v prefix "%${#last}d: " "$rank"
    trap : HUP INT QUIT TERM USR1 USR2
    set -o pipefail
    { hand_over "${start[@]}" 2>&1 >&3 3>&- | add_label >&2; } 3>&1 | add_label
}

add_label() {
    local line
    trap '' HUP INT QUIT TERM USR1 USR2
    while IFS= read -r line || [[ -n $line ]]; do printf '%s\n' "$prefix$line"; done
}

# Adds arguments for env to `start`. With ALL, a variable that is set already keeps its value.
choose_variables() {
    local items item passes_all=1
    IFS=, read -ra items <<<"$exports"
    if [[ ,$exports, != *,[Aa][Ll][Ll],* ]]; then
        passes_all=
        for item in $(compgen -e); do
            case $item in SLURM* | JOBYARD_* | *_VISIBLE_DEVICES | TMPDIR) continue ;; esac
            [[ ,$exports, = *,$item,* ]] || start+=(-u "$item")
        done
    fi
    for item in "${items[@]}"; do
        [[ $item = *=* ]] || continue
        [[ -n $passes_all ]] && printenv "${item%%=*}" >/dev/null || start+=("$item")
    done
}

signal_tasks() { kill -s "$1" -- "${pids[@]/#/-}" 2>/dev/null; }

# Exits with the highest status of any task.
await_tasks() {
    local worst=0 status left=("${pids[@]}") n
    while ((${#left[@]})); do
        for n in "${!left[@]}"; do
            # With --kill-on-bad-exit any task may be the first, so none is waited for.
            [[ -n $kills && ${#left[@]} != 1 ]] && kill -0 "${left[n]}" 2>/dev/null && continue
            woken=
            wait "${left[n]}" 2>/dev/null
            status=$?
            [[ -z $woken ]] || continue
            unset "left[n]"
            ((status <= worst)) || worst=$status
            [[ -z $kills || $status = 0 ]] || signal_tasks KILL
        done
        [[ -z $kills ]] || ((${#left[@]} < 2)) || sleep 0.2
    done
    exit "$worst"
}

# As under Slurm, nothing that a task has started outlasts the step.
end_step() {
    pids+=("${helpers[@]}")
    disown -a
    ((${#pids[@]} == 0)) || signal_tasks KILL
    rm -f -- "${slots[@]}" "${pids[@]/#/$tmp/task.}" "$tmp/input.$step".*
}
