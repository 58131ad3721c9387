"""WfFormat 1.5, the WfCommons record of a workflow's execution. Its commands are never run."""

from __future__ import annotations

import math
from collections.abc import Iterable
from datetime import UTC, datetime
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct

from jobyard import __version__
from jobyard.formats.text import read_text
from jobyard.model.errors import JobyardError, abridge
from jobyard.model.job import Job, Rule
from jobyard.model.resources import Resources
from jobyard.plan.graph import Graph

VERSION: Final = "1.5"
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


class _Header(_Part):
    schema_version: str | float | None = None


class Trace(Struct):
    """A graph, with what each of its jobs took and the size of each file."""

    graph: Graph
    seconds: dict[Job, float]
    resources: dict[Job, Resources]
    sizes: dict[str, int]


def read(path: str) -> Trace:
    text, remedy = read_text(path), f"Give a WfFormat {VERSION} trace with its execution."
    try:
        version = msgspec.json.decode(text, type=_Header).schema_version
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
    tasks = [
        _Task(j.id, j.id, [p.id for p in j.parents], children[j], [*j.inputs], [*j.outputs])
        for j in graph.jobs
    ]
    files = [_File(path, size, path in graph.temporary) for path, size in trace.sizes.items()]
    runs = [
        _Execution(job.id, trace.seconds[job], trace.resources[job].cores, _Command(job.rule.name))
        for job in graph.jobs
    ]
    execution = {
        "makespanInSeconds": round(ended - began, 3),
        "executedAt": began_at,
        "tasks": runs,
    }
    return {
        "name": name,
        "schemaVersion": VERSION,
        "createdAt": datetime.now(UTC).isoformat(),
        "runtimeSystem": {"name": "Jobyard", "version": __version__},
        "workflow": {"specification": {"tasks": tasks, "files": files}, "execution": execution},
    }


def _in_order(jobs: Iterable[Job]) -> list[Job]:
    """Parents first. Nothing has yet checked these jobs for cycles."""
    sorter: TopologicalSorter[Job] = TopologicalSorter(dict.fromkeys(jobs := list(jobs), ()))
    for job in jobs:
        sorter.add(job, *job.parents)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        raise JobyardError(f"{abridge(job.id for job in error.args[1][1:])} form a cycle") from None


def _trace(workflow: _Workflow) -> Trace:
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
    )


def _link(tasks: list[_Task], jobs: dict[str, Job], producers: dict[str, Job]) -> None:
    """An edge counts whether a parent, a child or a file states it."""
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
