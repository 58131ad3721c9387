"""The commands of Snakemake's cluster-generic executor, as options of the cluster back end."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import Any, Final

from jobyard.model.errors import JobyardError
from jobyard.system.text import read_text

EXEC_JOB: Final = "\x1f"  # stands in a job script where Jobyard's own is started
_JOB_SCRIPT: Final = "#!/bin/sh\n# properties = {properties}\n{exec_job}\n"

# The flags are the job's own command, and the text of its job script before and after ours.
_SUBMIT: Final = """set -- {flags} {script}
printf '%s%q%s' "$2" "$4" "$3" >"$4.job" && chmod +x "$4.job" &&
env -u SNAKEMAKE_PROFILE sh -c "$1"' "$1"' sh "$4.job"
"""
# For a profile with no such commands, under which Snakemake would wait for ever for a killed job.
_BY_PROGRAM: Final = {
    "sbatch": {
        "status": "env -uSQUEUE_{PARTITION,STATES,ACCOUNT,QOS,NAMES} squeue --me -a -h -o %i",
        "cancel": "scancel {ids}",
        "busy_pattern": "(Max|Grp)SubmitJob",
    },
    "qsub": {
        "status": """qstat -u "$(id -un)" | sed -n 's/^ *\\([0-9][0-9]*\\).*/\\1/p'""",
        "cancel": "qdel {ids}",
    },
}


def applies(given: Mapping[str, Any], site: Mapping[str, Any]) -> bool:
    """Whether the profile is for this executor, and the site has no commands of its own."""
    has_own = site["submit"] or site["preset"] != "none"
    return given.get("executor") == "cluster-generic" and not has_own


def site_options(given: Mapping[str, Any], site: Mapping[str, Any]) -> dict[str, Any]:
    """The options that all jobs share. Those of the `site` fill in what the profile lacks."""
    if site["extra"]:
        remedy = "Put those arguments in cluster-generic-submit-cmd."
        raise JobyardError("the profile's submit command does not take the site's extra", remedy)
    if not (submit := given.get("cluster_generic_submit_cmd")):
        raise JobyardError(
            "this executor needs cluster-generic-submit-cmd", "Add it to the profile."
        )
    is_elsewhere = re.search(r"\s(-M|--clusters?)\b", submit) and "sbatch" in submit
    program = None if is_elsewhere else re.search(r"\b(sbatch|qsub)(\s|$)", submit)
    known = _BY_PROGRAM[program[1]] if program else {}
    options = {name: value for name, value in known.items() if not site[name]}
    options["id_pattern"] = site["id_pattern"] or r"^\D*(\d+)"
    if status := given.get("cluster_generic_status_cmd"):
        options["status"] = f"{status.strip()} {{id}} | sed 's/^failed$/ended/'"
        options["id_pattern"] = r"\A\s*(.*\S)"
    if cancel := given.get("cluster_generic_cancel_cmd"):
        most = given.get("cluster_generic_cancel_nargs", 20) or 1000
        options["cancel"] = f"printf '%s\\0' {{ids}} | xargs -0 -n {most} {cancel}"
    for name in "status", "cancel":
        if not (name in options or site[name]):
            remedy = f"Add cluster-generic-{name}-cmd to the profile, or give -o {name}=COMMAND."
            raise JobyardError(f"the profile has no {name} command for its jobs", remedy)
    flags = dict.fromkeys((name for name in site if name.endswith("_flag")), "")
    return options | flags | {"submit": _SUBMIT}


def job_script(given: Mapping[str, Any]) -> str:
    """The template of the script that the submit command gets, whose properties it may read."""
    return read_text(str(given["jobscript"])) if "jobscript" in given else _JOB_SCRIPT


def job_options(command: str, template: str, properties: str, folder: str) -> dict[str, Any]:
    """The options of one job, whose submit `command` is filled in, and runs in `folder`."""
    try:
        script = template.format(properties=properties, exec_job=EXEC_JOB)
        before, after = script.split(EXEC_JOB)
    except (LookupError, ValueError):
        remedy = "Give it {exec_job} once, and no other placeholder but {properties}."
        raise JobyardError("the profile's jobscript cannot be filled in", remedy) from None
    return {"extra": (f"cd {shlex.quote(f'./{folder}')} && {command.strip()}", before, after)}
