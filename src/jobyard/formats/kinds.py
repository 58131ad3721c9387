"""Tell what kind of file a user has named: by its content, or failing that by its name."""

from __future__ import annotations

import os
import re
import shlex
from enum import StrEnum
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.system.text import read_opening


class Kind(StrEnum):
    WORKFLOW = "a Python workflow"
    SNAKEFILE = "a Snakefile"
    SCRIPT = "a batch script"
    DAG = "a DAG file"
    SUBMIT = "a submit file"
    LIST = "a list of commands"
    OTHER = "another kind of file"


DEFAULT_FILE: Final = "workflow.py"
SCRIPTS: Final = (".sh", ".bash", ".sbatch", ".slurm", ".oar")
HTCONDOR: Final = (".sub", ".submit", ".condor", ".jdl", ".dag")
# A shell could do harm with these. The programs become scripts when they name their interpreter.
_PROGRAMS: Final = (".py", ".r", ".pl", ".jl", ".rb", ".csh", ".tcsh", ".zsh")
_DATA: Final = (
    *(".toml", ".yaml", ".yml", ".json", ".csv", ".tsv", ".md", ".ipynb"),
    *(".nf", "makefile"),
)

_DIRECTIVE: Final = (
    r"#(?:(?:SBATCH|SLURM|OAR|PBS|BSUB|MSUB|COBALT|PJM|FLUX:|flux:|\$)[ \t]*-"
    r"|(?:DW|BB|BB_LUA)[ \t].*=|[ \t]?@[ \t]*queue\b)"
)
_IMPORTS_JOBYARD: Final = r"(?:import [\w., ]++; *)*+(?:from |import (?:[\w.]++, *)*)jobyard\b"
_RULE: Final = r"(?:rule|checkpoint)(?: +\w+)? *:[ \t]*(?:#.*|(?:input|output):.*)?$"
_NODE: Final = r"(?:JOB|SPLICE|SUBDAG)[ \t]+[^\s=]+[ \t]+\S|(?i:job[ \t]+\S+[ \t]+\S+\.sub)"
_SUBMIT_COMMAND: Final = r"(?i:executable|universe|shell|(?:container|docker)_image)"


def kind_of_file(path: str) -> Kind:
    return kind_of(read_opening(path), path)


def kind_of(text: str, path: str = "") -> Kind:
    name, interpreter = os.path.basename(path).lower(), _interpreter(text)
    if _may_be_python(interpreter, name) and (kind := _kind_of_python(text, name)):
        return kind
    if _has(text, _DIRECTIVE) and (interpreter or not name.endswith(_DATA)):
        return Kind.SCRIPT
    queues = _has(text, rf"{_SUBMIT_COMMAND}[ \t]*=") and _has(text, r"(?i:queue)\b")
    # Some submit files start with #!/bin/bash out of habit.
    if interpreter and not (queues and name.endswith(HTCONDOR) and "<<" not in text):
        return Kind.SUBMIT if "condor_submit" in interpreter else Kind.SCRIPT
    if name.endswith(SCRIPTS):
        return Kind.SCRIPT
    if name.endswith(_PROGRAMS + _DATA):
        return Kind.OTHER
    if name.endswith(".dag") or _has(text, _NODE):
        return Kind.DAG
    if name.endswith(HTCONDOR) or queues or _has(text, rf"{_SUBMIT_COMMAND}[ \t]+="):
        return Kind.SUBMIT
    return Kind.LIST


def _kind_of_python(text: str, name: str) -> Kind | None:
    """Recognise a workflow or a Snakefile. Planning executes those, so it takes clear signs."""
    comments = re.match(r"(?:[ \t]*+(?:#.*+)?\n)*+", text)
    has_header = bool(comments and _has(comments[0], _DIRECTIVE))  # later ones may be in a string
    has_rules = _has(text, _RULE)
    if is_snakefile(name) and (has_rules or not has_header):
        return Kind.SNAKEFILE
    if has_header:
        return None
    if name == DEFAULT_FILE or _makes_workflow(text):
        return Kind.WORKFLOW
    if has_rules or "snakemake" in _interpreter(text):
        return Kind.SNAKEFILE
    is_script = _interpreter(text) or _has(text, _DIRECTIVE)
    return Kind.WORKFLOW if _has(text, _IMPORTS_JOBYARD) and not is_script else None


def is_snakefile(path: str) -> bool:
    """Whether the name is like Snakefile, Snakefile.old, Snakefile_2, qc.smk or qc.snakefile."""
    name = os.path.basename(path).lower()
    if name.endswith((".smk", ".snakefile", ".snake")):
        return True
    return name.startswith("snakefile") and not name.endswith((".py", ".txt"))


def check_script(text: str, path: str) -> None:
    """Refuse a script that would be given to the wrong interpreter, or that is two things."""
    interpreter = _interpreter(text)
    if not text.startswith(interpreter) and not re.search(r"\b(?:ba)?sh\b", interpreter):
        raise JobyardError("its #! is not at the very start", "Delete what is before it.", path)
    if _may_be_python(interpreter, path.lower()) and _makes_workflow(text):
        raise JobyardError(
            "this is both a workflow and, by its directives, a batch script",
            "Delete the directives, and give the rules their resources.",
            path,
        )
    if not text.startswith("#!") and path.lower().endswith(_PROGRAMS):
        raise JobyardError(
            "this batch script does not name its interpreter",
            "Start it with a line such as #!/usr/bin/env python3.",
            f"{path}:1",
        )


def cannot_run(path: str) -> JobyardError:
    """The refusal of a file of the kind `OTHER`."""
    if path.lower().endswith(".py"):
        return JobyardError(
            "it makes no workflow, as it does not import jobyard",
            "For a workflow, add `from jobyard import Workflow` and `wf = Workflow()`. "
            "To run it as one job, start it with #!/usr/bin/env python3.",
            path,
        )
    return JobyardError(
        "Jobyard cannot run this kind of file",
        "Give a Python workflow, a Snakefile, a script that starts with #!, a submit or DAG file, "
        f"or a list of commands. If each line is one, use `jobyard run - < {shlex.quote(path)}`.",
        path,
    )


def _interpreter(text: str) -> str:
    return line[1] if (line := re.match(r"\s*+(#!.*)", text)) else ""


def _may_be_python(interpreter: str, name: str) -> bool:
    if interpreter:
        return bool(re.search("python|uv run|snakemake", interpreter))
    return not name.endswith(SCRIPTS + HTCONDOR + _DATA)


def _makes_workflow(text: str) -> bool:
    return "Workflow" in text and _has(text, _IMPORTS_JOBYARD)


def _has(text: str, start: str) -> bool:
    """Whether any line starts with this pattern."""
    return re.search(rf"(?m)^[ \t]*+(?:{start})", text) is not None
