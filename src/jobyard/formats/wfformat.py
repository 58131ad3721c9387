"""Read and write WfFormat 1.5, the WfCommons record of a workflow's execution.

Its commands are never run.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct

from jobyard.model import version
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.job import Job, Rule
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph
from jobyard.system.text import read_text

VERSION: Final = "1.5"
_NOT_IN_ID: Final = re.compile(rb"[^\w.-]|-(?=x[0-9a-f]{2})")
_ESCAPE: Final = re.compile(rb"-x([0-9a-f]{2})")
_Amount = Annotated[float, Meta(ge=0, le=2**62)]


class _Part(Struct, rename="camel", omit_defaults=True, gc=False):
    pass


class _Task(_Part):
    name: str
    id: str
    parents: list[str]
    children: list[str]
    input_files: list[str] | None = None
    output_files: list[str] | None = None


class _File(_Part):
    id: str
    size_in_bytes: Annotated[int, Meta(ge=0, le=2**62)]
    temporary: bool | None = None  # our addition; without it, every intermediate file is


class _Command(_Part):
    program: str | None = None


class _Execution(_Part):
    id: str
    runtime_in_seconds: _Amount
    core_count: _Amount | None = None
    command: _Command | None = None
    memory_in_bytes: _Amount | None = None


class _Specification(_Part):
    tasks: list[_Task]
    files: list[_File] = []


class _Executions(_Part):
    tasks: list[_Execution]


class _Workflow(_Part):
    specification: _Specification
    execution: _Executions


class _Document(_Part):
    workflow: _Workflow


class _SchemaVersion(_Part):
    schema_version: str | float | None = None


class Trace(Struct):
    """A graph, with what each of its jobs took and the size of each file."""

    graph: Graph
    seconds: dict[Job, float]
    resources: dict[Job, Resources]
    sizes: dict[str, int]
    memory: dict[Job, int] = {}  # the peak, of those jobs for which it is recorded


def read(path: str) -> Trace:
    text, remedy = read_text(path), f"Give a WfFormat {VERSION} trace with its execution."
    try:
        version = msgspec.json.decode(text, type=_SchemaVersion).schema_version
        if str(version) != VERSION:
            found = "it has no schemaVersion" if version is None else f"it is WfFormat {version}"
            raise JobyardError(found, remedy)
        # Not strict, because to JSON Schema a size of 5.0 is an integer.
        return _trace(msgspec.json.decode(text, type=_Document, strict=False).workflow)
    except (msgspec.DecodeError, RecursionError) as error:
        raise JobyardError(f"it is not a trace: {error}", remedy, path) from None
    except JobyardError as error:
        raise JobyardError(error.problem, error.remedy or remedy, path) from None


def write(trace: Trace, name: str, began: float, ended: float) -> dict[str, object]:
    """The document, for a JSON encoder."""
    graph, began_at = trace.graph, datetime.fromtimestamp(began, UTC).isoformat()
    children: dict[Job, list[str]] = {job: [] for job in graph.jobs}
    for job in graph.jobs:
        for parent in job.parents:
            children[parent].append(job.id)
    tasks, runs = [], []
    for job in graph.jobs:
        lists = [parent.id for parent in job.parents], children[job], job.inputs, job.outputs
        tasks.append(_Task(job.id, _id_for(job.id), *([*map(_id_for, one)] for one in lists)))
        cores, command = max(1, trace.resources[job].cores), _Command(job.rule.name)
        runs.append(_Execution(_id_for(job.id), trace.seconds[job], cores, command))
    files = [_File(_id_for(path), n, path in graph.temporary) for path, n in trace.sizes.items()]
    execution = {
        "makespanInSeconds": round(ended - began, 3),
        "executedAt": began_at,
        "tasks": runs,
    }
    return {
        "name": name,
        "schemaVersion": VERSION,
        "createdAt": datetime.now(UTC).isoformat(),
        "runtimeSystem": {"name": "Jobyard", "version": version.VERSION},
        "workflow": {"specification": {"tasks": tasks, "files": files}, "execution": execution},
    }


def _id_for(name: str) -> str:
    """Spell a name in the characters that the schema allows, with `-x5b` for `[` and so on."""
    escaped = _NOT_IN_ID.sub(lambda found: b"-x%02x" % ord(found[0]), os.fsencode(name))
    return escaped.decode()


def _name_for(spelt: str) -> str:
    if "-x" not in spelt:
        return spelt
    return os.fsdecode(_ESCAPE.sub(lambda found: bytes([int(found[1], 16)]), spelt.encode()))


def _restore_names(workflow: _Workflow) -> None:
    """Undo `_id_for` throughout a trace."""
    tasks = workflow.specification.tasks
    for task in tasks:
        for names in task.parents, task.children, task.input_files or [], task.output_files or []:
            names[:] = map(_name_for, names)
    parts: list[_Task | _File | _Execution] = [*tasks, *workflow.specification.files]
    for part in *parts, *workflow.execution.tasks:
        part.id = _name_for(part.id)


def _in_order(jobs: Iterable[Job]) -> list[Job]:
    """Sort the jobs, parents first. Nothing has yet checked them for cycles."""
    sorter: TopologicalSorter[Job] = TopologicalSorter(dict.fromkeys(jobs := list(jobs), ()))
    for job in jobs:
        sorter.add(job, *job.parents)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        raise JobyardError(f"{abridge(job.id for job in error.args[1][1:])} form a cycle") from None


def _trace(workflow: _Workflow) -> Trace:
    _restore_names(workflow)
    tasks, files = workflow.specification.tasks, workflow.specification.files
    runs = {run.id: run for run in workflow.execution.tasks}
    rules: dict[str, Rule] = {}
    jobs: dict[str, Job] = {}
    producers: dict[str, Job] = {}
    for task in tasks:
        if task.id in jobs:
            raise JobyardError(f"two tasks have the id '{task.id}'")
        if (run := runs.get(task.id)) is None:
            raise JobyardError(f"the task '{task.id}' has no runtime")
        # Nextflow names a task after its process; the others repeat the id.
        kind = (task.name == task.id and run.command and run.command.program) or task.name
        inputs, outputs = (
            tuple(dict.fromkeys(f or ())) for f in (task.input_files, task.output_files)
        )
        job = jobs[task.id] = Job(task.id, rules.setdefault(kind, Rule(kind)), inputs, outputs)
        for path in outputs:
            if (other := producers.setdefault(path, job)) is not job:
                raise JobyardError(f"both '{other.id}' and '{job.id}' write '{path}'")
    _link(tasks, jobs, producers)
    sizes = {file.id: file.size_in_bytes for file in files}
    stated = {file.id: file.temporary for file in files if file.temporary is not None}
    read_files = {path for job in jobs.values() for path in job.inputs}
    temporary = {path for path in producers if stated.get(path, path in read_files)}
    if unsized := temporary - sizes.keys():
        raise JobyardError(f"the file '{min(unsized)}' has no size")
    return Trace(
        Graph(_in_order(jobs.values()), producers, temporary),
        {job: runs[name].runtime_in_seconds for name, job in jobs.items()},
        {job: Resources(math.ceil(runs[name].core_count or 1)) for name, job in jobs.items()},
        sizes,
        {job: int(peak) for name, job in jobs.items() if (peak := runs[name].memory_in_bytes)},
    )


def _link(tasks: list[_Task], jobs: dict[str, Job], producers: dict[str, Job]) -> None:
    """Give the jobs their parents. An edge counts whether a parent, a child or a file states it."""
    parents = {task.id: dict.fromkeys(task.parents) for task in tasks}
    for task in tasks:
        for name in (*task.parents, *task.children):
            if name not in jobs:
                raise JobyardError(f"the task '{task.id}' names '{name}', which is no task")
        for name in task.children:
            parents[name][task.id] = None
    for job in jobs.values():
        makers = [producers[path] for path in job.inputs if producers.get(path, job) is not job]
        job.parents = tuple(dict.fromkeys([*map(jobs.__getitem__, parents[job.id]), *makers]))
