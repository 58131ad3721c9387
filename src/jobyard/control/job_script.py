"""The POSIX sh that runs in an allocation: start a worker, or stand in for one."""

from __future__ import annotations

import base64
import math
import os
import sys
from collections.abc import Mapping
from functools import cache
from itertools import groupby
from shlex import join, quote
from typing import Final

import jobyard
from jobyard.control.site_settings import PerRule
from jobyard.control.staging import Parcel
from jobyard.model import layout
from jobyard.model.files import is_url
from jobyard.model.layout import Spool
from jobyard.model.messages import FORMAT, Order
from jobyard.worker.observe import is_unchanged
from jobyard.worker.spawn import size_variables

RUNTIME: Final = f"{layout.FUNCTIONS}/runtime-{jobyard.__version__}.zip"
NO_PYTHON: Final = "none"
_GRACE: Final = 5.0  # where jobs share an allocation, no system keeps the time limit of each
PYTHON: Final = f"python{sys.version_info.major}.{sys.version_info.minor}"  # it runs our bytecode
_PACKAGE: Final = os.path.dirname(jobyard.__file__)
_RUNTIME_MODULES: Final = (
    *("__init__", "model/__init__", "model/context", "model/errors", "model/units"),
    *("formats/__init__", "formats/config", "formats/text", "worker/__init__", "worker/call"),
    "formats/samples",
)
CALL: Final = (
    "import base64, os, sys; sys.path.insert(0, sys.argv[1]); "
    "from jobyard.worker.call import run_call; "
    "os._exit(run_call(sys.argv[2], base64.b64decode(open(sys.argv[3]).read()), *sys.argv[4:]))"
)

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

_BEFORE_PREAMBLE: Final = """jobyard_folder=$PWD
trap 'echo "the preamble exited with status $?" >&2' EXIT
set -e"""
_AFTER_PREAMBLE: Final = """cd "$jobyard_folder"
trap - EXIT
set +e"""

_CARRY: Final = r"""
start &
worker=$!
trap 'kill "$worker" 2>/dev/null' TERM
while wait "$worker"; kill -0 "$worker" 2>/dev/null; do :; done
for path do
    shift
    [ ! -e "$path" ] || set -- "$@" "./$path"
done
[ ! -e "$stem.journal" ] || tar -chf "$JOBYARD_INDEX.result" "$@"
"""


def stand_in_path(token: str) -> str:
    return Spool(token).stand_in


def main_script(token: str, settings: PerRule, parcels: Mapping[int, Parcel]) -> str:
    """`parcels` are those that the back end carries."""
    lines = [f"stem={layout.ALLOCATIONS}/{token}/$JOBYARD_INDEX", "start() {"]
    worker = f'-P -m jobyard.worker "{token}/$JOBYARD_INDEX"'
    for test, python in _pythons(settings):
        lines.append(f"    if {test}; then exec {python} {worker}; fi")
    lines += f"    stem=$stem exec sh {stand_in_path(token)}", "}"
    if parcels:
        lines.append("case $JOBYARD_INDEX in")
        lines += (f"{index}) set -- {join(one.paths())} ;;" for index, one in parcels.items())
        lines += "*) exit 0 ;;", "esac", _CARRY
    else:
        lines.append("start")
    return _with_preamble(lines, settings, token)


def storage_script(token: str, settings: PerRule, url: str) -> str:
    """Needs no file of ours. It fetches the main script, and runs it in a folder of its own."""
    settings = PerRule(python="" if settings.python == NO_PYTHON else settings.python)
    stager = f'-P -m jobyard.storage {quote(url)} "{token}/$JOBYARD_INDEX"'
    lines = [f"if {test}; then exec {python} {stager}; fi" for test, python in _pythons(settings)]
    needed = f"jobyard[s3]=={jobyard.__version__}"
    return "\n".join([*lines, f"echo 'storage needs {needed}, and no Python here has it'; exit 1"])


def pilot_script(settings: PerRule, arguments: str, token: str, *, sandboxed: bool) -> str:
    # A back end that carries files expects a result, though a pilot's go through its channel.
    lines = [': >"$JOBYARD_INDEX.result"'] if sandboxed else []
    for test, python in _pythons(settings):
        lines.append(f"if {test}; then exec {python} -P -m jobyard.pilot {arguments}; fi")
    lines.append('echo "a pilot needs Jobyard, and no Python on $(uname -n) has it"; exit 1')
    script = _with_preamble(lines, settings, token)
    return f"mkdir -p {layout.ALLOCATIONS}/{token}\n{script}" if sandboxed else script


def _with_preamble(lines: list[str], settings: PerRule, token: str) -> str:
    if not settings.preamble:
        return "\n".join(lines)
    # `module` and `source` need bash. The script goes through a file, as it may be long.
    body = "\n".join([_BEFORE_PREAMBLE, *settings.preamble, _AFTER_PREAMBLE, *lines])
    return (
        f"script={layout.ALLOCATIONS}/{token}/$JOBYARD_INDEX.start\n"
        f'printf "%s\\n" {quote(body)} >"$script" || exit 1\n'
        'if command -v bash >/dev/null; then exec bash --norc "$script"; fi\n'
        'exec sh "$script"'
    )


def _pythons(settings: PerRule) -> list[tuple[str, str]]:
    """Pythons that may have this Jobyard: the test for each, and its command."""
    if settings.python == NO_PYTHON:
        return []
    named = quote(settings.python or "python3")
    same = f"import jobyard, sys; sys.exit(jobyard.__version__ != {jobyard.__version__!r})"
    by_name = f"{named} -P -c {quote(same)} 2>/dev/null", named
    if settings.python:
        return [by_name]
    ours = quote(sys.executable)
    command = f"{ours} -E"  # the preamble's PYTHONPATH is meant for the job's programs
    if path := os.environ.get("PYTHONPATH"):
        command = f"env PYTHONPATH={quote(path)} {ours}"
    return [(f"[ -x {ours} ] && [ -r {quote(_PACKAGE)}/worker/loop.py ]", command), by_name]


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


def write_runtime() -> None:
    if not os.path.exists(RUNTIME):
        with open(RUNTIME + ".part", "wb") as file:
            file.write(runtime())
        os.replace(RUNTIME + ".part", RUNTIME)


@cache
def runtime() -> bytes:
    """An archive of what a bare Python needs to call a job's function."""
    import io
    import zipfile

    import cloudpickle

    with zipfile.ZipFile(content := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for module in _RUNTIME_MODULES:
            archive.write(f"{_PACKAGE}/{module}.py", f"jobyard/{module}.py")
        for entry in os.scandir(os.path.dirname(cloudpickle.__file__)):
            if entry.name.endswith(".py"):
                archive.write(entry.path, f"cloudpickle/{entry.name}")
    return content.getvalue()
