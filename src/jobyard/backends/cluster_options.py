"""The options of the cluster back end, and presets for the schedulers that it knows."""

from __future__ import annotations

import re
from typing import Any, Literal

from jobyard.backends.base import Submission
from jobyard.backends.commands import job_name, script_path
from jobyard.backends.templates import (
    GRID_ENGINE_FLAGS,
    Flags,
    Values,
    amounts,
    check_flags,
    check_template,
    with_preset,
)
from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources


class ClusterOptions(Flags, frozen=True):
    preset: Literal["gridengine", "pbs", "lsf", "none"] = "none"
    submit: str | None = None
    status: str | None = None
    cancel: str | None = None
    find: str | None = None
    synchronous: bool = False
    id_pattern: str | None = None
    busy_pattern: str | None = None
    array_flag: str | None = None
    task_id: str | None = None
    largest_array: int = 1000

    def completed(self) -> ClusterOptions:
        return with_preset(self, _PRESETS[self.preset])


# The table that qstat prints cuts names short. A dependency and a hold both show as hqw.
_GRID_ENGINE_STATUS = r"""qstat -xml -g d -u "$(id -un)" | awk -F '[<>]' '
    $2 ~ /^job_list/ { split("", job) }
    { job[$2] = $3 }
    $2 == "/job_list" {
        state = job["state"]
        phase = state ~ /E.*q/ ? "held" : state ~ /q/ ? "queued" : "running"
        node = job["queue_name"]; sub(/.*@/, "", node)
        print job["JB_job_number"] (job["tasks"] == "" ? "" : "." job["tasks"]),
            phase, job["JB_name"], (node == "" ? "-" : node), (state == "r" ? "" : state)
    }
    $2 == "/job_info" { whole = 1 }
    END { exit !whole }'"""

_PBS_STATUS = r"""qselect -u "$(id -un)" | xargs -r qstat -f -w | awk '
    function show() { if (id != "") print id, phase, name, node }
    /^Job Id:/ { show(); id = $3; sub(/\..*/, "", id); node = "-" }
    $1 == "Job_Name" { name = $3 }
    $1 == "exec_host" { node = $3; sub(/\/.*/, "", node) }
    $1 == "job_state" {
        phase = $3 == "H" ? "held" : $3 ~ /[QWT]/ ? "queued" : $3 ~ /[CF]/ ? "ended" : "running"
    }
    END { show() }'"""

# Some versions of bjobs fail when there is no job to list.
_LSF_STATUS = r"""columns='jobid stat job_name first_host exit_reason'
jobs=$(bjobs -a -noheader -o "$columns" 2>&1) ||
    [[ $jobs = No*"job found" ]] || { echo "$jobs" >&2; exit 1; }
echo "$jobs" | awk '/^[0-9]/ {
    phase = $2 == "PEND" ? "queued" : $2 == "PSUSP" ? "held" : "running"
    if ($2 ~ /DONE|EXIT/) {
        phase = "ended"
        if ($5 ~ /^TERM_(MEMLIMIT|SWAP)/) phase = "out_of_memory"
        if ($5 ~ /^TERM_(RUNLIMIT|CPULIMIT)/) phase = "out_of_time"
        if ($5 ~ /^TERM_PREEMPT/) phase = "preempted"
        if ($5 ~ /^TERM_(FORCE_)?(OWNER|ADMIN)/) phase = "cancelled"
    }
    $2 = phase
    print
}'"""
_SELECT = re.compile(r"select=(\d+)((?::\w+=[^:,+]+)*)")

_PRESETS: dict[str, dict[str, Any]] = {
    "none": {},
    "gridengine": {
        **GRID_ENGINE_FLAGS,
        # -C '' keeps qsub from taking lines of the script that start with #$ for options.
        "submit": "qsub -terse -w e -r n -V -C '' -b n -S /bin/sh -j y -o /dev/null"
        " {flags} -N {name} {script}",
        "status": _GRID_ENGINE_STATUS,
        "cancel": "qdel {ids}",
        "id_pattern": r"^(\d+)(?:\.\S+)?$",
        "busy_pattern": r"jobs are allowed per",
        "array_flag": "-t 1-{size}",
        "task_id": "{id}.{task}",
    },
    "pbs": {
        "submit": "qsub -r n -V -S /bin/sh -j oe -o /dev/null {flags} -N {name} {script}",
        "status": _PBS_STATUS,
        "cancel": "qdel {ids}",
        "id_pattern": r"^(\d+)(?:\.\S+)?$",
        "busy_pattern": r"would exceed|Maximum number of jobs",
        "cores_flag": "-l select=1:ncpus={cores}",
        "memory_flag": "-l select=1:mem={memory_mb}mb",
        "time_flag": "-l walltime={seconds}",
        "gpus_flag": "-l select=1:ngpus={gpus}",
    },
    "lsf": {
        # At the limit of pending jobs, bsub would otherwise try for ever.
        "submit": "LSB_NTRIES=1 bsub -rn -o /dev/null {flags} -J {name} < {script}",
        "status": _LSF_STATUS,
        "cancel": "bkill {ids}",
        "id_pattern": r"Job <(\d+)>",
        "busy_pattern": r"[Pp]ending job threshold",
        "cores_flag": "-n {cores} -R 'span[hosts=1]'",
        "memory_flag": "-M {memory_mb}MB -R 'rusage[mem={memory_mb}MB/host]'",
        "time_flag": "-W {minutes}",
        "gpus_flag": "-gpu num={gpus}",
    },
}


def with_one_select(flags: list[str]) -> list[str]:
    """Merge PBS's `-l select=` arguments into one chunk, since a later one replaces an earlier."""
    chunk: dict[str, str] = {}
    count, others = "", []
    for word in flags:
        if (found := _SELECT.fullmatch(word.removeprefix("-l"))) is None:
            others.append(word)
            continue
        if others[-1:] == ["-l"]:
            others.pop()
        count = found[1]
        chunk |= {part.partition("=")[0]: f":{part}" for part in found[2].split(":")[1:]}
    return ["-l", f"select={count}{''.join(chunk.values())}", *others] if count else others


def submit_values(submission: Submission[Any], flags: list[str]) -> Values:
    return {
        **amounts(submission.resources),
        "script": script_path(submission),
        "name": job_name(submission),
        "token": submission.token,
        "folder": submission.folder,
        "spool": submission.spool,
        "flags": flags,
    }


def check_options(options: ClusterOptions) -> None:
    """Raise `JobyardError` unless these completed options can work."""
    needed = ("submit", "cancel") if options.synchronous else ("submit", "status", "cancel")
    if missing := [name for name in needed if not getattr(options, name)]:
        raise JobyardError(
            f"the cluster back end has no command for {', '.join(missing)}",
            "Set each as a site option, or set `preset` to gridengine, pbs or lsf.",
        )
    if options.synchronous and options.submit == _PRESETS[options.preset].get("submit"):
        raise JobyardError(
            "the preset's submit command does not wait for the job",
            "Set `submit` to one that does, or remove `synchronous`.",
        )
    sample = submit_values(Submission("", "", "", 1, Resources(), options, "", ""), [])
    check_template("submit", options.submit, sample)
    check_template("status", options.status, ["id"])
    check_template("cancel", options.cancel, ["name", "token"] if options.synchronous else ["ids"])
    check_template("find", options.find, ["token"])
    check_flags(options)

    _require("submit", options.submit, "script")
    if options.extra or options.after_flag or options.array_flag:
        _require("submit", options.submit, "flags")
    _require("cancel", options.cancel, "name" if options.synchronous else "ids")
    if options.array_flag:
        _require("task_id", options.task_id, "id")
        _require("task_id", options.task_id, "task")
        if not options.task_variable:
            raise JobyardError("array_flag needs task_variable", "Set it, like SGE_TASK_ID.")
    for name, groups in ("id_pattern", 1), ("busy_pattern", None):
        try:
            pattern = re.compile(getattr(options, name) or "()")
        except re.error as error:
            raise JobyardError(f"{name}: {error}", "Write a regular expression.") from None
        if groups and pattern.groups != groups:
            raise JobyardError(f"{name} needs one group", r"Put the id in brackets: Job (\d+).")


def _require(option: str, template: str | None, placeholder: str) -> None:
    if f"{{{placeholder}}}" not in (template or ""):
        raise JobyardError(f"{option} has no {{{placeholder}}}", "Add that placeholder.")
