"""Carry out a `Delegation`: its submit commands, and its part of the script on the node."""

from __future__ import annotations

import shlex

from jobyard.model.delegation import MATCH_ATTRIBUTE, UPLOAD, WORK_FOLDER, Delegation

RESULTS = ".jobyard-results"  # a folder, because a file that is missing would hold the job
_CHECKPOINT_CODE = 85

# HTCondor signals only this script. The job's program is told in turn, and has time to save.
_SUPERVISE = """work=$_CONDOR_SCRATCH_DIR/{work} evicted= followers=
mkdir -p "$work" || exit
{before}
trap 'evicted=1; : >"$work/evicted"; kill -s {signal} $(cat "$work/pid") 2>/dev/null' {signal}
(eval {body}) &
worker=$!
while wait $worker; status=$?; kill -0 $worker 2>/dev/null; do :; done
[ -z "$followers" ] || kill $followers"""
_FOLLOW = """: >>"$work/{name}"
tail -c +$(($(wc -c <"$work/{name}") + 1)) -f "$work/{name}" >&{descriptor} &
followers="$followers $!\""""
# Neither ending is the attempt's, so no receipt may come of it, and the claim is given up.
_START_AFRESH = """
if [ -n "$evicted" ] || [ -e "$work/paused" ]; then
    for path in "$1.result" {spool}/"$1".*; do [ "${{path##*.}}" = inbox ] || rm -rf "$path"; done
    exit {code}
fi
[ "$status" != {code} ] || status=1
rm -rf {results}/saved"""


def supervised(delegation: Delegation, body: str, spool: str | None) -> str:
    """Shell code that runs `body`, and sets `status`. `spool` is given if files are carried."""
    before = []
    if spool and delegation.saves:
        before.append(f'export JOBYARD_SAVED="$PWD"/{RESULTS}/saved')
    if spool and delegation.streams:
        before.append(f'exec 3>&1 4>&2 >>{RESULTS}/"$1".out 2>&1')
        for name in delegation.streams:
            before.append(_FOLLOW.format(name=name, descriptor=3 if name == "output" else 4))
    code = _SUPERVISE.format(
        work=WORK_FOLDER,
        before="\n".join(before),
        signal=delegation.kill_signal or "TERM",
        body=shlex.quote(body),
    )
    if spool:
        ending = {"spool": shlex.quote(spool), "code": _CHECKPOINT_CODE, "results": RESULTS}
        code += _START_AFRESH.format_map(ending)
    return code


def commands(delegation: Delegation, carries_files: bool) -> dict[str, str]:
    """The submit commands, but for the lists of files. Their values are plain text."""
    found = {"kill_sig": delegation.kill_signal and f"SIG{delegation.kill_signal}"}
    if not carries_files:  # the job writes its streams and checkpoints in place
        return found
    if delegation.streams:
        found |= {"output": "", "error": "", **delegation.streams}
        found |= {f"stream_{name}": "true" for name in delegation.streams}
    if delegation.saves_on_exit:
        found["checkpoint_exit_code"] = str(_CHECKPOINT_CODE)
        found["transfer_checkpoint_files"] = RESULTS
    if delegation.saves_on_eviction:
        found["when_to_transfer_output"] = "ON_EXIT_OR_EVICT"
    return found


def match_attributes(delegation: Delegation) -> dict[str, str]:
    """Make an attribute for each `$$(...)`, which HTCondor fills in in the job's ad."""
    escaped = (text.replace('"', '\\"') for text in delegation.matches)
    return {f"MY.{MATCH_ATTRIBUTE.format(n)}": f'"{text}"' for n, text in enumerate(escaped)}


def uploads(delegation: Delegation) -> dict[str, str]:
    """Each file's name in the scratch folder, and its URL as a remap spells it."""
    escaped = (url.replace(";", "\\;").replace("=", "\\=") for url in delegation.uploads)
    return {UPLOAD.format(number): url for number, url in enumerate(escaped)}
