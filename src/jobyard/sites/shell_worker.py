"""The POSIX sh that stands in for a worker, on a node with no Jobyard."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable, Mapping
from itertools import groupby
from shlex import join, quote
from typing import Final

from jobyard.model.files import folders_above, is_url
from jobyard.model.layout import Spool
from jobyard.model.messages import FORMAT
from jobyard.model.order import Order
from jobyard.sites.runtime import CALL, INVOKE, PYTHON, RUNTIME
from jobyard.worker.leftovers import PATIENCE, written_places
from jobyard.worker.outputs import is_as_made, is_only_logs
from jobyard.worker.pipes import REPLACED
from jobyard.worker.spawn import size_variables

_GRACE: Final = 5.0  # where jobs share an allocation, no system keeps the time limit of each

# It claims, notes the start and writes the receipt as the worker does, but measures only time.
_SHELL_WORKER: Final = r"""
command -v cksum >/dev/null || cksum() ( # some builds of busybox lack it
    set -- $(od -An -v -tu1); n=$# sum=0
    while [ $n != 0 ]; do set -- "$@" $((n & 255)); n=$((n >> 8)); done
    for byte do
        sum=$((sum ^ byte << 24))
        for _ in 1 2 3 4 5 6 7 8; do sum=$((sum << 1 ^ (sum >> 31) * 0x104C11DB7)); done
    done
    echo $((sum ^ 0xFFFFFFFF))
)
seal() { # unlike the shell, cat reports a full disk that NFS tells of only at close
    printf '%s %s\n' "$(printf %s "$1" | cksum | cut -d' ' -f1)" "$1" | cat >>"$stem.journal"
}
seal_surely() { # not every cat does, so the line is read back
    until seal "$1" && grep -qF -- "$1" "$stem.journal"; do
        [ -d "${stem%/*}" ] || return
        sleep 1; echo >>"$stem.journal"
    done
}
take() { # on NFS, ln may report failure after succeeding
    draft=$1.$node.$$.$slot
    echo sh >"$draft" && { ln "$draft" "$1" || [ "$draft" -ef "$1" ] || (set -C; echo sh >"$1"); }
    set -- $?; rm -f "$draft"; return "$1"
} 2>/dev/null
refresh() { for path do [ -d "$path" ] || [ -f "$path" ] && true <"$path"; done; true; } 2>/dev/null
slot=0 part= cause= on_failure=0
leave() {
    [ -n "$part" ] || seal '{"type":"left"}'
    [ "$cause" = success ] || exit "$on_failure"
    exit 0
}
give_back() { seal '{"type":"returned","tokens":['"$JOBYARD_TOKEN"']}'; leave; }
needs() { grep -q '"receipt","token":'"$2"',"outcome":{"cause":"success"' "$1" || give_back; }
make_room() {
    if [ -e "$1" ] || [ -h "$1" ]; then
        if [ "$2" = ours ]; then rm -rf -- "$1"
        else mv -- "$1" "$1.kept-$(date +%Y%m%d-%H%M%S)"; fi
    fi
    mkdir -p -- "$(dirname -- "$1")"
}
shell() {
    if command -v bash >/dev/null; then exec bash --norc -euo pipefail "$script"; fi
    exec sh -eu "$script"
}
beat() {
    trap 'kill $!; exit' TERM
    while kill -0 $$; do sleep @HEARTBEAT@ & wait $!; touch -c "$stem.claim"; done
}
expire() {
    trap 'kill $!; exit' TERM
    sleep "$limit" & wait $!; kill -USR1 "${part:-$$}"
    sleep "$grace" & wait $!; kill -KILL "$job"
}
find_leftovers() { # by the log, which they inherit twice; this starts no process
    pids=
    for one in /proc/[0-9]*; do
        [ "$one/fd/9" -ef "$capture" ] || [ "$one/fd/2" -ef "$capture" ] || continue
        pids="$pids ${one#/proc/}"
    done
    [ -n "$pids" ]
}
holds() { # whether a leftover has one of these paths open for writing
    for path do
        path=$(readlink -f -- "$path") && for pid in $pids; do ls -l "/proc/$pid/fd"; done |
            sed -n 's|^l.w[^>]*> \(.*\)|>\1/|p' | grep -qF -- ">$path/" && return
    done
    false
}
signs_of_life() {
    for path do ls -ilnLR -- "$path"; done
    counts=$held ticks=0
    for pid in $pids; do
        [ ! -p "/proc/$pid/fd/0" ] || counts=1
        read -r stat <"/proc/$pid/stat" && set -- ${stat##*) } || continue
        ticks=$((ticks + ${12} + ${13} + ${14} + ${15}))
    done
    [ -z "$counts" ] || echo $((ticks / 100))
}
await_writers() { # as `worker.leftovers` does
    idle=0 seconds=0 signs=
    while [ -z "$cause" ] && find_leftovers; do
        if [ $((seconds % @PERIOD@)) = 0 ]; then
            was_held=$held held= before=$signs
            ! holds "$@" || held=1
            signs=.$(signs_of_life "$@")
            if [ "$signs" = "$before" ]; then idle=$((idle + 1)); else idle=0; fi
            [ "$idle" = 0 ] || [ -n "$held$was_held" ] || return
            if [ -n "$held" ] && [ "$idle" -ge @PATIENCE@ ]; then
                cause=missing_output
                echo "A process outlived the command, had an output open, and did nothing." \
                    >>"$capture"
            fi
        fi
        sleep 1; seconds=$((seconds + 1))
    done
    [ -z "$cause" ] || kill $pids
} 2>/dev/null
run() {
    capture=$stem.slot$slot held= pids=
    began=$(date +%s) cause=
    seal '{"type":"started","token":'"$JOBYARD_TOKEN"',"time":'"$began"',"slot":'$slot'}' || exit 1
    beat >/dev/null 2>&1 &
    heart=$!
    trap 'cause=preempted; kill "$job" 2>/dev/null' TERM
    "$@" </dev/null >>"$capture" 2>&1 9>&1 &
    job=$! timer=
    [ -z "$part" ] || echo "$job" >"$stem.pid$slot"
    trap 'cause=out_of_time; kill "$job" 2>/dev/null' USR1
    [ -z "$limit" ] || { expire >/dev/null 2>&1 & timer=$!; }
    while wait "$job"; status=$?; kill -0 "$job" 2>/dev/null; do :; done
    case " 0 $excused " in *" $status "* | *" any "*) await_outputs ;; esac
    [ -z "$timer" ] || kill "$timer" 2>/dev/null
    if [ "$status" = 0 ]; then cause=${cause:-success}; else cause=${cause:-exit_code}; fi
    size=$(wc -c <"$stem.slot$slot") offset=0
    if [ -n "$part" ]; then share_log; else mv -f "$stem.slot0" "$stem.log"; fi
    outcome='{"cause":"'$cause'","exit_code":'$status',"wall":'$(($(date +%s) - began))'}'
    log='["'$JOBYARD_INDEX'.log",'$((offset + 0))','$((size + 0))']'
    missing=
    [ "$cause" != success ] || has_outputs || missing=',"missing":true'
    receipt='"token":'"$JOBYARD_TOKEN"',"outcome":'"$outcome"',"log":'"$log$missing"
    seal_surely '{"type":"receipt",'"$receipt"'}'
    kill "$heart" 2>/dev/null
    [ -z "${scratch:-}" ] || rm -rf -- "$scratch"
    leave
}
node=$(printf %s "${JOBYARD_NODE:-$(uname -n)}" | tr -cd 'A-Za-z0-9._@:-')
take "$stem.claim" || exit 0
seal '{"type":"header","format":@FORMAT@}'
seal '{"type":"joined","node":"'"$node"'"}'
"""

# For an allocation with several jobs. Each runs in a subshell, whose process id is `part`.
_SHARED: Final = r"""
share_log() {
    [ "$status" = 0 ] || [ ! -e "$stem.stop$slot" ] || cause=cancelled
    until take "$stem.lock"; do sleep 1; done
    offset=$(wc -c <"$stem.log")
    cat "$stem.slot$slot" >>"$stem.log" && rm -f "$stem.slot$slot"
    rm -f "$stem.lock"
}
see_out() {
    : >"$stem.ended$slot"
    for mate in $mates; do
        until [ -e "$stem.ended$mate" ]; do
            for pipe do [ ! -p "$pipe" ] || true <>"$pipe"; done
            case ${status:-0}$replaced in 0 | 141) ;; *)
                [ -n "$contested" ] && [ -z "$replaced" ] ||
                    { : >"$stem.stop$mate"; kill "$(cat "$stem.pid$mate")"; } ;;
            esac
            sleep 1
        done
    done 2>/dev/null
}
check_pipe() {
    [ -p "$1" ] || [ ! -e "$1" ] || { cause=missing_output replaced=1; echo "$2" >>"$capture"; }
}
gather() {
    for one in $parts; do while wait "$one"; kill -0 "$one" 2>/dev/null; do :; done; done
    parts=
    rm -f -- "$@" "$stem".pipe*
    [ -z "$evicted" ] || leave
}
parts= evicted= replaced=
trap 'evicted=1; kill $parts 2>/dev/null' TERM
: >"$stem.log"
"""


def shell_worker_script(
    orders: Mapping[int, list[Order]],
    *,
    sandbox: bool,
    heartbeat: float = 20,
    grace: float | None = None,
    linger: float = 5,
) -> str:
    """In a `sandbox`, whatever lies in the way of an output is ours. With a `grace`, the script
    keeps each job's time limit itself."""
    head = _SHELL_WORKER.replace("@FORMAT@", str(FORMAT))
    head = head.replace("@PERIOD@", str(math.ceil(linger) or 1)).replace(
        "@PATIENCE@", str(PATIENCE)
    )
    lines = [head.replace("@HEARTBEAT@", str(math.ceil(heartbeat))), "case $JOBYARD_INDEX in"]
    for index, own in orders.items():
        shared = len(own) > 1
        steps = _shared_steps(own, sandbox, grace) if shared else _steps(own[0], sandbox, grace)
        lines += f"{index})", *steps, ";;"
    return "\n".join([*lines, "esac", "leave", ""])


def _shared_steps(orders: list[Order], sandbox: bool, grace: float | None) -> list[str]:
    slots = {order.token: slot for slot, order in enumerate(orders)}
    steps = [_SHARED]
    for _, members in groupby(orders, lambda order: order.peers.stage):
        stage = list(members)
        pipes = [path for order in stage for path in order.pipes]
        # A second name reaches whoever waits at a pipe that has been deleted or replaced.
        links = {path: f'"$stem.pipe{index}"' for index, path in enumerate(pipes)}
        for path, link in zip(map(quote, links), links.values(), strict=True):
            steps.append(f"[ ! -p {path} ] || rm -- {path}; make_room {path} -; mkfifo -- {path}")
            steps.append(f"ln -- {path} {link} 2>/dev/null")
        for order in stage:
            steps.append(f"( part=$(exec sh -c 'echo $PPID') slot={slots[order.token]}")
            if order.peers.mates:
                named = {*order.outputs, *(order.fingerprint.inputs if order.fingerprint else ())}
                mates = " ".join(str(slots[token]) for token in order.peers.mates)
                steps.append(f"mates='{mates}' contested={'1' * order.on_exit.contested}")
                own = (f"{quote(path)} {links[path]}" for path in named.intersection(pipes))
                steps.append(f"trap {quote(' '.join(['see_out', *own]))} EXIT")
            steps += *_steps(order, sandbox, grace or _GRACE), ') & parts="$parts $!"'
        steps.append(join(["gather", *pipes]))
    return steps


def _steps(order: Order, sandbox: bool, grace: float | None) -> list[str]:
    variables = size_variables(order) | {
        "JOBYARD_TOKEN": str(order.token),
        "JOBYARD_JOB": order.job,
        "JOBYARD_ATTEMPT": str(order.number),
    }
    variables |= order.executable.environment
    if order.conditions.checkpoint_folder:
        variables["JOBYARD_CHECKPOINT"] = order.conditions.checkpoint_folder
    steps = ["export " + " ".join(f"{name}={quote(value)}" for name, value in variables.items())]
    if order.executable.environment_file:
        steps.insert(0, f". ./{quote(order.executable.environment_file)}")
    limit = grace is not None and order.resources.time
    steps.append(f"limit={math.ceil(limit)} grace={math.ceil(grace or 0)}" if limit else "limit=")
    steps.append("script=$stem.script$slot")
    if order.on_exit.fails_allocation:
        steps.append("on_failure=1")
    steps.append(_refresh(_files_used(order)))
    for parent in order.peers.awaited:
        journal = Spool(parent.allocation).journal if parent.allocation else '"$stem.journal"'
        steps.append(f"needs {journal} {parent.token}")
    if order.peers.awaited:
        steps += (f"[ -e {quote(path)} ] || give_back" for path in order.needed)
    ours = {old.path for old in order.replaces if not is_url(old.path) and is_as_made(old)}
    ours.update(path for path in order.files if is_only_logs(path, order.logs))
    for path in order.files:
        steps.append(f"make_room {quote(path)} {'ours' if sandbox or path in ours else 'theirs'}")
    for path in map(quote, order.logs):
        steps.append(f"[ -e {path} ] && [ ! -f {path} ] || make_room {path} ours")
    if folders := list(
        filter(None, (order.conditions.checkpoint_folder, order.conditions.scratch))
    ):
        steps.append(f"scratch={quote(order.conditions.scratch)}; mkdir -p {join(folders)}")
    made = (
        () if order.transfers.buffer or order.transfers.directives else order.files
    )  # or they are in a buffer
    written = () if order.transfers.on_node else written_places(order)
    tests = " && ".join(f"[ -e {quote(path)} ]" for path in made) or "true"
    codes = "any" if order.on_exit.contested else join(map(str, order.on_exit.success_codes))
    checks = [join(["await_writers", *written])]
    checks += (join(["check_pipe", path, f"{path} {REPLACED}"]) for path in order.pipes)
    steps.append(f"excused='{codes}'; await_outputs() {{ {'; '.join(checks)}; }}")
    steps.append(f"has_outputs() {{ {_refresh(made)}; {tests}; }}")
    if order.transfers.on_node or order.transfers.urls:
        needy = "a URL" if order.transfers.urls else "a node-local buffer"
        problem = f"{needy} needs Jobyard, and no Python on this node has it"
        return [*steps, f"run sh -c 'echo {problem}; exit 126'"]
    content, start = order.executable.command, "shell"
    if order.executable.function:
        content = base64.b64encode(order.executable.argument).decode()
        program = quote(INVOKE if order.value_file else CALL)
        start = f'{PYTHON} -P -c {program} {RUNTIME} {order.executable.function} "$script"'
        start += f" {quote(order.value_file)}" if order.value_file else ""
    if order.executable.launcher:
        start = f'"$(command -v bash || echo sh)" {join(order.executable.launcher)} "$script"'
    return [*steps, f'printf "%s\\n" {quote(content)} >"$script"', f"run {start}"]


def _files_used(order: Order) -> list[str]:
    journals = (
        Spool(parent.allocation).journal for parent in order.peers.awaited if parent.allocation
    )
    inputs = dict.fromkeys([*order.needed, *(one.path for one in order.sources)])
    own = (
        order.executable.function,
        order.conditions.checkpoint_folder,
        *order.executable.attachments,
    )
    # The slash has each input itself opened too, which renews its size.
    return [*journals, *(f"{path}/" for path in inputs), *order.files, *filter(None, own)]


def _refresh(paths: Iterable[str]) -> str:
    """Open each folder above these paths, from the top, as `system.fresh` does."""
    folders = {folder for path in paths if not is_url(path) for folder in folders_above(path)}
    names = [name if name.startswith("/") else f"./{name}" for name in sorted(folders)]
    return join(["refresh", ".", *names])
