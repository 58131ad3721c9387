"""Refuse directives for PBS, LSF, Grid Engine and the like, unless they change no result."""

from __future__ import annotations

import re
from typing import Final, NamedTuple

from jobyard.model.errors import JobyardError
from jobyard.system.text import warn


class _Scheduler(NamedTuple):
    harmless: str  # an option, with its value, that cannot change a result
    variables: str  # those that it gives to a job
    in_place: str = ""  # the option without which a job starts in the home folder


_VALUE: Final = r"""[ \t]*(?:"[^"]*"|'[^']*'|[^\s"']+)"""
_SHELL: Final = r"-S[ \t]*\S*/(?:ba)?sh"
_LIMIT: Final = r"(?:(?:walltime|cput|[pv]?mem|ncpus|ppn|[hs]_(?:rt|vmem|data)|mem_free)=[\w.:]+?"
_LIMITS: Final = rf"-l[ \t]*(?:{_LIMIT}|(?:nodes|select)=1)(?:[,:](?=[a-z])|(?!\S)))++"
_SCHEDULERS: Final = {
    "#PBS": _Scheduler(rf"-[NAPqMmrpjk]{_VALUE}|-V|{_SHELL}|{_LIMITS}", r"PBS_\w+|NCPUS", "-d"),
    "#$": _Scheduler(
        rf"-pe[ \t]+(?:smp|openmp|threads?|shared\w*)[ \t]+\d+|-[NAPqMmrRpj][ \t]{_VALUE}|-V|-cwd"
        rf"|{_SHELL}|{_LIMITS}",
        r"SGE_\w+|NSLOTS|NHOSTS|JOB_ID|JOB_NAME|PE_HOSTFILE",
        "-cwd",
    ),
    "#BSUB": _Scheduler(
        rf"-J[ \t]*\"?[\w.-]+\"?|-[PGqWMu][ \t]{_VALUE}|-n[ \t]*\d+|-[BNr]"
        r"""|-R[ \t]*["']?(?:(?:span\[hosts=1|rusage\[mem=\w+)\] ?)+["']?""",
        r"LSB_\w+|LS_SUBCWD",
    ),
}
_UNKNOWN: Final = _Scheduler("(?!)", "(?!)")
_DIRECTIVE: Final = re.compile(
    r"^[ \t]*(#(?:PBS|BSUB|MSUB|COBALT|PJM|FLUX:|flux:|\$)(?=[ \t]*-)|#DISBATCH\b"
    r"|# ?@(?=[ \t]*queue\b))(.*)",
    re.MULTILINE,
)
_READ_BY_SBATCH: Final = ("#PBS", "#BSUB")
_RELATIVE_CD: Final = r"""cd[ \t]+["']?[\w.]"""


def refuse_foreign_directives(text: str, path: str) -> None:
    """Raise for a directive that could change a result, and warn of the others.

    A script that is also written for Slurm or OAR is judged as that scheduler would read it.
    """
    for_slurm = re.search(r"(?m)^#SBATCH[ \t]", text)
    is_portable = for_slurm or re.search(r"(?m)^#OAR[ \t]", text)
    counted = _READ_BY_SBATCH if for_slurm and "--ignore-pbs" not in text else ()
    first: dict[str, re.Match[str]] = {}
    for directive in _DIRECTIVE.finditer(_without_documents(text)):
        prefix, options = directive.groups()
        if is_portable and prefix not in counted:
            continue
        harmless = _SCHEDULERS.get(prefix, _UNKNOWN).harmless
        if not re.fullmatch(rf"(?:[ \t]*+(?:{harmless})(?!\S))++[ \t]*(?:#.*)?", options):
            problem = f"Jobyard does not carry out `{directive[0].strip()[:80]}`"
            raise JobyardError(problem, _remedy(prefix), _place(directive, path))
        first.setdefault(prefix, directive)
    for prefix, directive in first.items():
        if not is_portable:
            _refuse_reliance(text, prefix, path)
        warn(_place(directive, path), f"ignoring the {prefix} lines, which change no result.")


def _refuse_reliance(text: str, prefix: str, path: str) -> None:
    """Refuse a script that needs its scheduler's variables, or to start in the home folder.

    Without those, its commands would act on the wrong files.
    """
    _, variables, in_place = _SCHEDULERS[prefix]
    if used := re.search(rf"(?m)^[^#\n]*?\b({variables})\b(?!:?-)", text):
        raise JobyardError(f"Jobyard does not set {used[1]}", _remedy(prefix), _place(used, path))
    if in_place and not re.search(rf"(?m)^{re.escape(prefix)}.*[ \t]{in_place}\b", text):
        moved = re.search(r"(?m)^[ \t]*cd[ \t]+\S+", text)
        if moved and re.search(_RELATIVE_CD, moved[0]):
            problem = f"a script with {prefix} lines starts in the home folder, but would not here"
            raise JobyardError(problem, "Give `cd` the whole path.", _place(moved, path))


def _without_documents(text: str) -> str:
    """Blank the here-documents, whose directives are those of another script."""
    lines, end = text.split("\n"), ""
    for index, line in enumerate(lines if "<<" in text else ()):
        if end:
            lines[index], end = "", "" if line.strip() == end else end
        elif opened := re.match(r"""[^#]*?(?<!<)<<-?[ \t]*["'\\]?([A-Za-z_]\w*)""", line):
            end = opened[1]
    return text if end else "\n".join(lines)


def _remedy(prefix: str) -> str:
    if prefix == "#DISBATCH":
        return "Make each line a whole command. For order or repeats, write a workflow."
    return (
        f"Replace the {prefix} lines with #SBATCH lines, and their variables with Slurm's. "
        "Those work on every site."
    )


def _place(match: re.Match[str], path: str) -> str:
    line = match.string.count("\n", 0, match.start()) + 1
    return f"{path}:{line}"
