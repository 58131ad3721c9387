# Jobyard's agent on one host of an SSH pool: sh AGENT VERB [ARGUMENT...]
#
# It keeps its records beside itself. A job has a folder, named by its token, with:
#   script    what to run
#   booking   "cores memory gpu,gpu" while it holds them
#   cause     why it was told to stop
#   sandbox/  its files, where none are shared, until the controller has fetched the result
# and, once over, the line "token status cause" in the file `ended`.
#
# Processes are known by a mark in their environment. Unlike a process id, a mark is never
# reused, and it stays with a child that detaches itself.

cd "$(dirname "$0")" || exit
agent=$PWD/${0##*/} verb=$1 token=${2:-}
GRACE=30

marks() {
    grep -aoHz -- "^$1" /proc/[0-9]*/environ 2>/dev/null | tr '\0' '\n'
}

supervised() {
    marks 'JOBYARD_POOL_TOKEN=.*' | sed 's/.*=//' | sort -u | tr '\n' ' '
}

# The job's marked processes, those in their sessions or in session $1, and all descendants.
tree() {
    cat /proc/[0-9]*/stat 2>/dev/null | awk -v first="${1:-}" \
        -v marked="$(marks "JOBYARD_POOL_JOB=$token\$" | cut -d/ -f3 | tr '\n' ' ')" '
        { pid = $1; sub(/.*\) /, ""); if ($1 != "Z") { parent[pid] = $2; session[pid] = $4 } }
        END {
            sessions[first]
            for (n = split(marked, list); n; n--) if (list[n] in session) sessions[session[list[n]]]
            do {
                grew = 0
                for (pid in parent)
                    if (!(pid in ours) && (session[pid] in sessions || parent[pid] in ours)) {
                        ours[pid]; grew = 1; print pid
                    }
            } while (grew)
        }'
}

signal() {
    pids=$(tree "${2:-}")
    [ -z "$pids" ] || kill -s "$1" $pids 2>/dev/null
}

# Follows a TERM. Returns only when no process is left.
end_tree() {
    waited=0
    while [ -n "$(tree "$1")" ]; do
        sleep 1
        waited=$((waited + 1))
        [ $waited -lt $GRACE ] || signal KILL "$1"
    done
}

retire() {
    echo "$1 $2 $(cat "$1/cause" 2>/dev/null)" >>ended || return
    if [ -d "$1/sandbox" ]; then rm -f "$1/booking"; else rm -rf "./$1"; fi
}

# Frees what jobs held when their host went down. A scan can miss a process that is starting.
reap() {
    alive=" $(supervised)"
    for booking in */booking; do
        job=${booking%/*}
        case $alive in *" $job "*) continue ;; esac
        [ -e "$booking" ] || continue
        sleep 1
        alive=" $(supervised)"
        case $alive in *" $job "*) continue ;; esac
        [ ! -e "$booking" ] || retire "$job" lost
    done
}

case $verb in
state) # TOKEN...
    shift
    reap
    for job in */; do
        job=${job%/}
        if booking=$(cat "$job/booking" 2>/dev/null); then echo "running $job $booking"; fi
        if [ -d "$job/sandbox" ]; then echo "sandbox $job"; fi
    done
    if [ -n "$(find ended -size +2000 2>/dev/null)" ]; then mv ended ended.old; fi
    for log in ended.old ended; do
        [ ! -e $log ] || awk -v asked=" $* " 'index(asked, " " $1 " ") { print "ended", $0 }' $log
    done
    ;;
start) # TOKEN BOOKING HOST_CORES HOST_MEMORY SECONDS, with the supervisor's mark set
    # Book first and count second: of two controllers that race, at least one sees the other.
    (set -C; echo "$3" >"$token/booking") || exit
    if cat ./*/booking 2>/dev/null | awk -v cores="$4" -v memory="$5" '
        { cores -= $1; memory -= $2; for (n = split($3, gpu, ","); n; n--) twice += seen[gpu[n]]++ }
        END { exit !(cores < 0 || memory < 0 || twice) }'
    then
        rm -rf "./$token"
        echo full
    else
        setsid sh "$agent" supervise "$token" "$6" </dev/null >/dev/null 2>&1 &
    fi
    ;;
supervise) # TOKEN SECONDS
    # Marked before it looks for a cause, so that no cancel falls between the two.
    JOBYARD_POOL_JOB=$token setsid sh -c '[ -e "$0/cause" ] || exec sh "$0/script"' "$token" &
    job=$!
    if [ "$3" != 0 ]; then
        setsid sh "$agent" limit "$token" "$3" $job &
        timer=$!
    fi
    wait $job
    status=$?
    [ -z "${timer:-}" ] || kill -s TERM -- $timer -$timer
    [ -e "$token/cause" ] || signal TERM $job
    end_tree $job
    retire "$token" $status
    ;;
limit) # TOKEN SECONDS SESSION
    sleep "$3" || exit
    [ -e "$token/cause" ] || { echo out_of_time >"$token/cause"; signal TERM "$4"; }
    end_tree "$4"
    ;;
cancel) # TOKEN...
    shift
    for token; do
        if [ ! -e "$token/booking" ]; then
            continue
        elif [ -e "$token/cause" ]; then
            signal KILL
        else
            echo cancelled >"$token/cause"
            signal TERM
        fi
    done
    true
    ;;
discard) # TOKEN
    [ -e "$token/booking" ] || { chmod -R u+rwX "./$token" 2>/dev/null; rm -rf "./$token"; }
    ;;
esac
