# Start and stop daemons by name. The testbed that sources this sets S, LOGS and DAEMON_ENV.

# A pid file holds "pid start-time", so a recycled pid is never taken for ours.
born() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }
alive() { local p t; read -r p t 2>/dev/null <"$S/run/$1.id" && [[ -n $t && $(born "$p") == "$t" ]]; }
gone() { ! alive "$1"; }
await() { # SECONDS COMMAND...
    local end=$((SECONDS + $1)); shift
    until "$@" &>/dev/null; do
        ((SECONDS < end)) || { echo "timed out: $* (logs: $LOGS)" >&2; return 1; }
        sleep 0.2
    done
}
start() { # NAME COMMAND...
    local name=$1; shift
    alive "$name" && return
    setsid env -i PATH="$PATH" "${DAEMON_ENV[@]}" "$@" </dev/null >>"$S/log/$name.log" 2>&1 &
    echo "$! $(born $!)" >"$S/run/$name.id"
}
stop() { # NAME SIGNAL
    local pid
    if alive "$1"; then
        read -r pid _ <"$S/run/$1.id"
        kill "-$2" "$pid"
        await 30 gone "$1" || { kill -KILL "$pid"; await 10 gone "$1"; }
    fi
    rm -f "$S/run/$1.id"
}
