"""What `condor_submit` is given for a submission: the description, and the script to run."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from msgspec import Struct
from msgspec.structs import replace

from jobyard.backends import htcondor_delegation
from jobyard.backends.base import Refused, Submission
from jobyard.backends.commands import job_script, safe_name
from jobyard.backends.htcondor_delegation import RESULTS
from jobyard.model.delegation import Delegation
from jobyard.model.errors import JobyardError
from jobyard.model.tables import Size
from jobyard.model.units import MIB, format_duration

RESOURCE_NAME = "GLIDEIN_ResourceName"
# HTCondor would start an interrupted job again, unseen. NumJobStarts cannot prevent that: it is
# recorded late, and may still be 0 after the pool restarts.
_ONCE = "(JobStatus == 2 || (NumShadowStarts ?: 0) == 0)"
# A list that `condor_qedit` can change while the job waits.
_ELSEWHERE = "!stringListIMember(TARGET.Machine, MY.JobyardAvoid)"
_NAME_NODE = r"""
JOBYARD_NODE=$(sed -n 's/^Machine = "\(.*\)"$/\1/p' "${_CONDOR_MACHINE_AD:-/dev/null}")
export JOBYARD_NODE
"""
_PLAIN = re.compile(r"[\w./+@-]+( [\w./+@-]+)*", re.ASCII)
# What the promises rest on.
_RESERVED = re.compile(
    r"queue|executable|arguments|initialdir|output|error|requirements|periodic_(remove|hold\w*)"
    r"|max_retries|retry_until|success_exit_code|on_exit_remove|checkpoint_exit_code"
    r"|hold|max_idle|max_materialize|leave_in_queue|preserve_relative_paths"
    r"|(should_|when_to_)transfer_\w+|transfer_(input_files|output_\w+)|(\+|my\.)jobyard\w*",
    re.I,
)
_SESSION = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "LD_LIBRARY_PATH")
_PYTHON = ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX")


class HTCondorOptions(Struct, frozen=True):
    transfer_files: bool | None = None  # None: unless every machine shares our file system
    pool: str = ""  # the collector, if not the configured one
    requirements: str = ""
    remove_when: str = ""
    attributes: dict[str, str | int | float | bool] = {}
    accounting_group: str = ""
    disk: Size | None = None
    getenv: tuple[str, ...] | None = None
    environment: dict[str, str] = {}
    x509_proxy: str = ""
    oauth_services: tuple[str, ...] = ()
    scitokens_file: str = ""
    extra: tuple[str, ...] = ()


def check_options(options: HTCondorOptions) -> None:
    for name in [*options.attributes, *options.environment]:
        if not re.fullmatch(r"(?!(?i:jobyard))[A-Za-z_]\w*", name, re.ASCII):
            raise JobyardError(f"{name!r} cannot name an attribute or a variable", "Rename it.")
    for line in options.extra:
        command = re.fullmatch(r"\s*(\+?[\w.]+)\s*=.*(?<!\\)", line.rstrip())
        if not command:
            raise JobyardError(f"extra: {line!r} is not a command", "Write `name = value`.")
        if _RESERVED.fullmatch(command[1]):
            remedy = "Remove it, or use the site option of that purpose."
            raise JobyardError(f"extra: Jobyard itself decides `{command[1]}`", remedy)


def is_plain(path: str) -> bool:
    """Whether a path can stand in HTCondor's lists of files, which have no quoting."""
    return bool(_PLAIN.fullmatch(path))


def spool_from_folder(submission: Submission[HTCondorOptions]) -> PurePosixPath:
    spool = PurePosixPath(submission.spool)
    if spool.is_relative_to(submission.folder):
        spool = spool.relative_to(submission.folder)
    if not is_plain(str(spool)):
        raise Refused(f"HTCondor cannot transfer files to {spool}")
    return spool


def script(submission: Submission[HTCondorOptions], carries_files: bool) -> str:
    variables = submission.options.environment.items()
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables)
    # HTCondor sets neither; the shell has a default PATH.
    body = f'export PATH HOME="${{HOME:-$PWD}}"{_NAME_NODE}{exports}{submission.script}'
    delegation = Delegation.from_directives(submission.directives)
    if not carries_files:
        if delegation:
            body = htcondor_delegation.supervised(delegation, body, None) + "\nexit $status"
        return job_script(replace(submission, script=body, directives=()), "$1")
    spool = spool_from_folder(submission)
    run = f"(eval {shlex.quote(body)})\nstatus=$?"
    if delegation:
        run = htcondor_delegation.supervised(delegation, body, str(spool))
    results = "".join(
        f"{index}) result={shlex.quote(transfer.result)};; "
        for index, transfer in enumerate(submission.transfers)
    )
    return f"""#!/bin/sh
export JOBYARD_INDEX="$1"
mkdir -p {RESULTS}
bundle={shlex.quote("." if spool.is_absolute() else f"./{spool}")}/$1.tar
if [ -e "$bundle" ]; then tar -xpf "$bundle" && rm "$bundle" || exit; fi
{run}
case $1 in {results}*) result=;; esac
[ ! -f "$result" ] || mv -- "$result" {RESULTS}/
exit $status
"""


def description(
    submission: Submission[HTCondorOptions],
    carries_files: bool,
    bundled: Collection[str],
    domain: str = "",
) -> str:
    """Write the submit description.

    It is read in the submission's folder if files are carried, and otherwise in its spool. `domain`
    is this host's file system, for a job that shares it and yet has URLs transferred.
    """
    delegation = Delegation.from_directives(submission.directives) or Delegation()
    resumes = carries_files and delegation.saves  # HTCondor has its checkpoint, and restarts it
    options, resources = submission.options, submission.resources
    spool = spool_from_folder(submission) if carries_files else "."
    getenv = options.getenv
    if getenv is None:
        getenv = () if carries_files else _SESSION + _PYTHON
    wishes = {
        "batch_name": safe_name(submission.name),
        "notification": "never",
        "request_cpus": resources.cores,
        "request_memory": math.ceil(resources.memory / MIB),
        "request_gpus": resources.gpus,
        "request_disk": math.ceil((options.disk or 0) / 1024),
        "getenv": _literal(",".join(getenv)),
        "accounting_group": _literal(options.accounting_group),
        "x509userproxy": _literal(options.x509_proxy),
        "use_oauth_services": _literal(",".join(options.oauth_services)),
        "scitokens_file": _literal(options.scitokens_file),
        **{f"MY.{name}": _attribute(value) for name, value in options.attributes.items()},
    }
    wanted = " ".join(options.requirements.splitlines())
    required = [*([] if resumes else [_ONCE]), *_placement(submission)]
    required += [f"({wanted})"] * bool(wanted)
    if domain and "filesystemdomain" not in wanted.lower():
        required.append(f"TARGET.FileSystemDomain == {_attribute(domain)}")
    unwanted = [] if resumes else ["JobStatus == 1 && NumShadowStarts > 0"]
    unwanted += [f"({' '.join(options.remove_when.splitlines())})"] * bool(options.remove_when)
    essentials = {
        "MY.JobyardToken": f'"{submission.token}"',
        "MY.JobyardAvoid": avoided(submission),
        "executable": f"{spool}/{submission.token}.sh",
        "arguments": "$(Process)",
        "output": f"{spool}/$(Process).out",
        "error": f"{spool}/$(Process).out",
        "requirements": " && ".join(required),
        "periodic_remove": " || ".join(unwanted),
        "should_transfer_files": "YES" if carries_files else "NO",
    }
    if resources.time:
        # allowed_execute_duration can miss a job that starts within a second of its match.
        elapsed, limit = "time() - JobCurrentStartExecutingDate", math.ceil(resources.time)
        essentials |= {
            "periodic_hold": f"JobStatus == 2 && {elapsed} > {limit}",
            "periodic_hold_reason": f'"it passed its time limit of {format_duration(limit)}"',
        }
    queue = [f"queue {submission.size}"]
    uploads = htcondor_delegation.uploads(delegation)
    if carries_files:
        outputs = {RESULTS: str(spool)} | uploads
        essentials |= _transfers(("$(inputs)",), delegation.downloads, outputs)
        rows = (_inputs(submission, index, bundled) for index in range(submission.size))
        queue = ["queue inputs from (", *rows, ")"]
    elif domain:  # the script writes its own output, which HTCondor would replace with nothing
        essentials |= _transfers((), delegation.downloads, uploads) | {"output": "", "error": ""}
    delegated = htcondor_delegation.commands(delegation, carries_files)
    essentials |= {name: _literal(text) for name, text in delegated.items()}
    essentials |= htcondor_delegation.match_attributes(delegation)
    return "\n".join([*_lines(wishes), *options.extra, *_lines(essentials), *queue, ""])


def _transfers(
    inputs: tuple[str, ...], urls: tuple[str, ...], outputs: Mapping[str, str]
) -> dict[str, str]:
    remaps = _literal(";".join(f"{name}={place}" for name, place in outputs.items()))
    return {
        "should_transfer_files": "YES",
        "when_to_transfer_output": "ON_EXIT",
        "preserve_relative_paths": "true",
        "transfer_input_files": ",".join([*inputs, *map(_literal, urls)]),
        "transfer_output_files": ",".join(outputs) or '""',
        "transfer_output_remaps": remaps and f'"{remaps}"',
    }


def avoided(submission: Submission[HTCondorOptions]) -> str:
    return f'"{",".join(filter(is_plain, submission.avoid))}"'


def _placement(submission: Submission[HTCondorOptions]) -> list[str]:
    """Write the requirements on the machine. Machines name themselves, so a name must be plain."""
    clauses = [_ELSEWHERE]
    if pin := submission.resources.pin:
        if not is_plain(pin.node):
            raise Refused(f"a requirement cannot name the machine {pin.node!r}")
        clauses.append(f'TARGET.Machine == "{pin.node}"')
        if pin.resource and pin.resource[0] == RESOURCE_NAME and is_plain(pin.resource[1]):
            clauses.append(f'TARGET.{RESOURCE_NAME} == "{pin.resource[1]}"')
    return clauses


def _inputs(submission: Submission[HTCondorOptions], index: int, bundled: Collection[str]) -> str:
    inputs = submission.transfers[index].inputs if submission.transfers else ()
    # A trailing slash would ask for a folder's contents.
    listed = [path.rstrip("/") for path in inputs if path not in bundled]
    spool = spool_from_folder(submission)
    if len(listed) < len(inputs):
        listed.append(f"{spool}/{index}.tar")
    # With an empty list, a member would inherit the first one's.
    return ",".join(listed) or f"{spool}/{submission.token}.sh"


def _lines(commands: Mapping[str, object]) -> list[str]:
    return [f"{name} = {value}" for name, value in commands.items() if value]


def _literal(text: str) -> str:
    if re.search(r"[\r\n]|\\\s*$|\$\$\(", text):
        raise Refused(f"a submit description cannot hold {text!r}")
    return text.replace("$", "$(DOLLAR)")


def _attribute(value: str | float | bool) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    return _literal('"' + value.replace('"', '\\"') + '"')
