"""Choose a format by the file's name."""

from __future__ import annotations

import os
import re
import shlex

from jobyard.formats.snakemake import is_snakefile
from jobyard.model.errors import JobyardError
from jobyard.model.job import Blueprint
from jobyard.model.records import Source

SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm", ".oar")
HTCONDOR = (".sub", ".submit", ".condor", ".jdl", ".dag")
# Files that are surely not lists of commands, and that it could be harmful to run as such.
_OTHER_KINDS = (
    *(".toml", ".yaml", ".yml", ".json", ".csv", ".tsv", ".md", ".ipynb"),
    *(".nf", "makefile"),
)


def load(source: Source) -> Blueprint:
    name = source.file.lower()
    if not os.path.exists(source.file) or os.path.isdir(source.file):
        remedy = "Name a workflow or a list of commands, or change folder with -C."
        raise JobyardError(f"there is no file '{source.file}' in {os.getcwd()}", remedy)
    if name.endswith(".py") or source.script_arguments is not None:
        from jobyard.formats import python_file

        return python_file.load(source)
    if is_snakefile(name):
        from jobyard.formats.snakemake import load as snakefile

        return snakefile.load(source)
    if name.endswith(SCRIPTS) or (name.endswith(HTCONDOR) and _has_lines(source, "#SBATCH ")):
        from jobyard.formats.batch import rule

        return rule.load(source)
    if name.endswith(_OTHER_KINDS):
        raise JobyardError(
            "Jobyard cannot run this kind of file",
            "Give a Python workflow, a Snakefile, a batch script, a submit or DAG file, or a list "
            "of commands. If each line is a command, use "
            f"`jobyard run - < {shlex.quote(source.file)}`.",
            source.file,
        )
    if name.endswith(".dag") or _has_lines(source, r"(?-i:JOB)[ \t]+[^\s=]+[ \t]+\S"):
        from jobyard.formats.htcondor import dag

        return dag.load(source.file)
    if name.endswith(HTCONDOR) or _has_lines(source, r"executable[ \t]*=", r"queue\b"):
        from jobyard.formats.htcondor import submit

        return submit.load(source.file, macros=submit.read_macros(source.settings))
    from jobyard.formats import command_list

    return command_list.load(source.file)


def _has_lines(source: Source, *starts: str) -> bool:
    """HTCondor's users name their files freely, and some of Slurm's call theirs job.sub."""
    if not os.path.isfile(source.file) or not os.access(source.file, os.R_OK):
        return False
    with open(source.file, encoding="utf-8-sig", errors="replace") as file:
        opening = file.read(1 << 16)
    return all(re.search(rf"(?im)^[ \t]*{start}", opening) for start in starts)
