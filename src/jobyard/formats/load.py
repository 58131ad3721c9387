"""Load the files of a run, by their kind."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Final

from msgspec import structs

from jobyard.formats.kinds import Kind, cannot_run, check_script, kind_of_file
from jobyard.model.errors import JobyardError
from jobyard.model.job import Blueprint
from jobyard.model.records import Source
from jobyard.system.text import read_text

SEVERAL: Final = (Kind.SCRIPT, Kind.SUBMIT, Kind.LIST)  # of which one run may take several
_INSTEAD_OF_SET: Final = {
    Kind.LIST: "Put the value in the lines, which then run again when it changes.",
    Kind.DAG: 'Add a line such as VARS ALL_NODES name="value".',
}


def load(source: Source) -> Blueprint:
    if not os.path.exists(source.file) or os.path.isdir(source.file):
        remedy = "Name a workflow or a list of commands, or change folder with -C."
        raise JobyardError(f"there is no file '{source.file}' in {os.getcwd()}", remedy)
    kind = kind_of_file(source.file) if source.script_arguments is None else Kind.WORKFLOW
    for path in source.more_files:
        if (other := kind_of_file(path)) is not kind or kind not in SEVERAL:
            remedy = "Run them one after the other."
            remedy += " A script's arguments go after --." * (kind is Kind.SCRIPT)
            problem = f"it is read as {other}, so cannot run with {source.file}, {kind}"
            raise JobyardError(problem, remedy, path)
    refuse_settings(source, kind)
    files = source.file, *source.more_files
    match kind:
        case Kind.WORKFLOW:
            from jobyard.formats import python_file

            return python_file.load(source)
        case Kind.SNAKEFILE:
            from jobyard.formats.snakemake import load as snakefile

            return snakefile.load(source)
        case Kind.SCRIPT:
            from jobyard.formats.batch import rule
            from jobyard.formats.foreign_directives import refuse_foreign_directives

            for path in files:
                check_script(text := read_text(path), path)
                refuse_foreign_directives(text, path)
            return rule.load(source)
        case Kind.DAG:
            from jobyard.formats.htcondor import dag

            return dag.load(source.file)
        case Kind.SUBMIT:
            from jobyard.formats.htcondor import submit

            macros = submit.read_macros(source.settings)
            return _together({path: submit.load(path, macros=macros) for path in files})
        case Kind.LIST:
            from jobyard.formats import command_list

            return _together({path: command_list.load(path) for path in files})
        case Kind.OTHER:
            raise cannot_run(source.file)


def refuse_settings(source: Source, kind: Kind) -> None:
    """Refuse `--set` and `--config` for a kind of file that would not read them."""
    if source.settings and kind in _INSTEAD_OF_SET:
        raise JobyardError(f"{kind} does not read --set", _INSTEAD_OF_SET[kind])
    if source.config_files and kind in (*SEVERAL, Kind.DAG):
        remedy = "Leave it out: it is for Python workflows and Snakefiles."
        raise JobyardError(f"{kind} does not read --config", remedy)


def _together(blueprints: Mapping[str, Blueprint]) -> Blueprint:
    """The jobs of several files of one kind, as one workflow."""
    first, *others = blueprints.values()
    if not others:
        return first
    owners: dict[str, str] = {}
    limits: dict[str, int] = {}
    for path, blueprint in blueprints.items():
        for name in {job.rule.name for job in blueprint.jobs}:
            if (owner := owners.setdefault(name, path)) != path:
                problem = f"its jobs would have the same names as those of {owner}"
                raise JobyardError(problem, "Rename one.", path)
        for name, most in blueprint.limits.items():
            limits[name] = min(most, limits.get(name, most))
    jobs = [job for blueprint in blueprints.values() for job in blueprint.jobs]
    return structs.replace(first, jobs=jobs, default_jobs=jobs, limits=limits)
