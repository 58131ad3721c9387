"""The POSIX sh that stands in for a worker, on a node with no Jobyard."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from itertools import groupby
from shlex import join, quote
from typing import Final

from jobyard.control.runtime import CALL, PYTHON, RUNTIME
from jobyard.model.files import is_url
from jobyard.model.layout import Spool
from jobyard.model.messages import FORMAT, Order
from jobyard.worker.observe import is_unchanged
from jobyard.worker.spawn import size_variables

_GRACE: Final = 5.0  # where jobs share an allocation, no system keeps the time limit of each

# It claims, notes the start and writes the receipt as the worker does, but measures only time.
_STAND_IN: Final = r"""
command -v cksum >/dev/null || cksum() ( # some builds of busybox lack it
    set -- $(od -An -v -tu1); n=$# sum=0
    while [ $n != 0 ]; do set -- "$@" $((n & 255)); n=$((n >> 8)); done
    for byte do
        sum=$((sum ^ byte << 24))
        for _ in 1 2 3 4 5 6 7 8; do sum=$((sum << 1 ^ (sum >> 31) * 0x104C11DB7)); done
    done
    echo $((sum ^ 0xFFFFFFFF))
)
seal() { printf '%s %s\n' "$(printf %s "$1" | cksum | cut -d' ' -f1)" "$1" >>"$stem.journal"; }
slot=0 part=
leave() { [ -n "$part" ] || seal '{"type":"left"}'; exit 0; }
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
run() {
    began=$(date +%s) cause=
    seal '{"type":"started","token":'"$JOBYARD_TOKEN"',"time":'"$began"',"slot":'$slot'}' || exit 1
    beat >/dev/null 2>&1 &
    heart=$!
    trap 'cause=preempted; kill "$job" 2>/dev/null' TERM
    "$@" </dev/null >>"$stem.slot$slot" 2>&1 &
    job=$! timer=
    [ -z "$part" ] || echo "$job" >"$stem.pid$slot"
    trap 'cause=out_of_time; kill "$job" 2>/dev/null' USR1
    [ -z "$limit" ] || { expire >/dev/null 2>&1 & timer=$!; }
    while wait "$job"; status=$?; kill -0 "$job" 2>/dev/null; do :; done
    kill "$heart" $timer 2>/dev/null
    if [ "$status" = 0 ]; then cause=${cause:-success}; else cause=${cause:-exit_code}; fi
    size=$(wc -c <"$stem.slot$slot") offset=0
    if [ -n "$part" ]; then share_log; else mv -f "$stem.slot0" "$stem.log"; fi
    outcome='{"cause":"'$cause'","exit_code":'$status',"wall":'$(($(date +%s) - began))'}'
    log='["'$JOBYARD_INDEX'.log",'$((offset + 0))','$((size + 0))']'
    seal '{"type":"receipt","token":'"$JOBYARD_TOKEN"',"outcome":'"$outcome"',"log":'"$log"'}'
    [ -z "${scratch:-}" ] || rm -rf -- "$scratch"
    leave
}
(set -C; echo sh >"$stem.claim") 2>/dev/null || exit 0
seal '{"type":"header","format":@FORMAT@}'
node=$(printf %s "${JOBYARD_NODE:-$(uname -n)}" | tr -cd 'A-Za-z0-9._@:-')
seal '{"type":"joined","node":"'"$node"'"}'
"""

# For an allocation with several jobs. Each runs in a subshell, whose process id is `part`.
_SHARED: Final = r"""
share_log() {
    [ "$status" = 0 ] || [ ! -e "$stem.stop$slot" ] || cause=cancelled
    until mkdir "$stem.lock" 2>/dev/null; do sleep 1; done
    offset=$(wc -c <"$stem.log")
    cat "$stem.slot$slot" >>"$stem.log" && rm -f "$stem.slot$slot"
    rmdir "$stem.lock"
}
see_out() {
    : >"$stem.ended$slot"
    for mate in $mates; do
        until [ -e "$stem.ended$mate" ]; do
            for pipe do true <>"$pipe"; done
            case ${status:-0} in 0 | 141) ;; *)
                [ -n "$contested" ] || { : >"$stem.stop$mate"; kill "$(cat "$stem.pid$mate")"; } ;;
            esac
            sleep 1
        done
    done 2>/dev/null
}
gather() {
    for one in $parts; do while wait "$one"; kill -0 "$one" 2>/dev/null; do :; done; done
    parts=
    rm -f -- "$@"
    [ -z "$evicted" ] || leave
}
parts= evicted=
trap 'evicted=1; kill $parts 2>/dev/null' TERM
: >"$stem.log"
"""


def stand_in(
    orders: Mapping[int, list[Order]],
    *,
    sandbox: bool,
    heartbeat: float = 20,
    grace: float | None = None,
) -> str:
    """In a `sandbox`, whatever lies in the way of an output is ours. With a `grace`, the script
    keeps each job's time limit itself."""
    head = _STAND_IN.replace("@FORMAT@", str(FORMAT))
    lines = [head.replace("@HEARTBEAT@", str(math.ceil(heartbeat))), "case $JOBYARD_INDEX in"]
    for index, own in orders.items():
        shared = len(own) > 1
        steps = _shared_steps(own, sandbox, grace) if shared else _steps(own[0], sandbox, grace)
        lines += f"{index})", *steps, ";;"
    return "\n".join([*lines, "esac", "leave", ""])


def _shared_steps(orders: list[Order], sandbox: bool, grace: float | None) -> list[str]:
    slots = {order.token: slot for slot, order in enumerate(orders)}
    steps = [_SHARED]
    for _, members in groupby(orders, lambda order: order.stage):
        stage = list(members)
        pipes = [path for order in stage for path in order.pipes]
        for path in map(quote, pipes):
            steps.append(f"[ ! -p {path} ] || rm -- {path}; make_room {path} -; mkfifo -- {path}")
        for order in stage:
            steps.append(f"( part=$(exec sh -c 'echo $PPID') slot={slots[order.token]}")
            if order.mates:
                named = {*order.outputs, *(order.fingerprint.inputs if order.fingerprint else ())}
                mates = " ".join(str(slots[token]) for token in order.mates)
                steps.append(f"mates='{mates}' contested={'1' * order.contested}")
                steps.append(f"trap {quote(join(['see_out', *named.intersection(pipes)]))} EXIT")
            steps += *_steps(order, sandbox, grace or _GRACE), ') & parts="$parts $!"'
        steps.append(join(["gather", *pipes]))
    return steps


def _steps(order: Order, sandbox: bool, grace: float | None) -> list[str]:
    variables = size_variables(order) | {
        "JOBYARD_TOKEN": str(order.token),
        "JOBYARD_JOB": order.job,
        "JOBYARD_ATTEMPT": str(order.number),
    }
    variables |= order.environment
    if order.checkpoint_folder:
        variables["JOBYARD_CHECKPOINT"] = order.checkpoint_folder
    steps = ["export " + " ".join(f"{name}={quote(value)}" for name, value in variables.items())]
    limit = grace is not None and order.resources.time
    steps.append(f"limit={math.ceil(limit)} grace={math.ceil(grace or 0)}" if limit else "limit=")
    steps.append("script=$stem.script$slot")
    for parent in order.awaited:
        journal = Spool(parent.allocation).journal if parent.allocation else '"$stem.journal"'
        steps.append(f"needs {journal} {parent.token}")
    if order.awaited and order.fingerprint:
        steps += (f"[ -e {quote(path)} ] || give_back" for path in order.fingerprint.inputs)
    ours = {old.path for old in order.replaces if not is_url(old.path) and is_unchanged(old)}
    for path in order.files:
        steps.append(f"make_room {quote(path)} {'ours' if sandbox or path in ours else 'theirs'}")
    if folders := list(filter(None, (order.checkpoint_folder, order.scratch))):
        steps.append(f"scratch={quote(order.scratch)}; mkdir -p {join(folders)}")
    if order.on_node or order.urls:
        needy = "a URL" if order.urls else "a node-local buffer"
        problem = f"{needy} needs Jobyard, and no Python on this node has it"
        return [*steps, f"run sh -c 'echo {problem}; exit 126'"]
    content, start = order.command, "shell"
    if order.function:
        content = base64.b64encode(order.argument).decode()
        start = f'{PYTHON} -P -c {quote(CALL)} {RUNTIME} {order.function} "$script"'
    if order.launcher:
        start = f'"$(command -v bash || echo sh)" {join(order.launcher)} "$script"'
    return [*steps, f'printf "%s\\n" {quote(content)} >"$script"', f"run {start}"]
