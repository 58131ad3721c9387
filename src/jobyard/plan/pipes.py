"""Find the jobs that pipes connect, and refuse those that could never run side by side."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from jobyard.model.errors import JobyardError, abridge
from jobyard.model.files import PIPE
from jobyard.model.job import Job
from jobyard.plan.graph import Graph


def link_pipes(graph: Graph, jobs: Sequence[Job]) -> None:
    """Fill in `graph.pipelines` for these jobs, which are new or have new inputs."""
    writers = [job for job in jobs if job.rule.marks and job not in graph.pipelines]
    readers: dict[str, list[Job]] = {path: [] for job in writers for path in pipes_of(job)}
    if not readers and not graph.pipelines:
        return
    for job in jobs:
        for path in dict.fromkeys(job.inputs):
            if (name := graph.aliases.get(path)) and name in pipes_of(graph.producers[path]):
                problem = f"{job.id} reads the pipe '{name}' as '{path}'"
                raise JobyardError(problem, "Use the pipe's own name.", job.rule.place_of(job))
            if path in readers:
                readers[path].append(job)
            elif (writer := graph.producers.get(path)) and path in pipes_of(writer):
                earlier = [one for one in graph.pipelines[writer] if path in one.inputs]
                readers[path] = list(dict.fromkeys([*earlier, job]))
    for path, found in readers.items():
        writer = graph.producers[path]
        _check_readers(path, writer, found, asked_for=path not in graph.temporary)
        ends = (graph.pipelines.get(end, (end,)) for end in (writer, *found))
        pipeline = tuple({job: None for part in ends for job in part})
        graph.pipelines.update(dict.fromkeys(pipeline, pipeline))
    if readers:
        for pipeline in {graph.pipelines[graph.producers[path]]: None for path in readers}:
            _check_alike(pipeline)
        _check_no_waiting(graph, jobs)


def pipes_of(job: Job) -> list[str]:
    return [path for path, mark in zip(job.outputs, job.rule.marks, strict=False) if mark & PIPE]


def _check_readers(path: str, writer: Job, readers: list[Job], *, asked_for: bool) -> None:
    place = writer.rule.place_of(writer)
    if asked_for or not readers:
        problem = "is a target" if readers else "has no reader among the jobs that are asked for"
        remedy = "Ask for an output of the job that reads it, or leave out pipe()."
        raise JobyardError(f"the pipe '{path}' {problem}", remedy, place)
    if len(readers) > 1:
        raise JobyardError(
            f"the pipe '{path}' has several readers: {abridge(job.id for job in readers)}",
            "Write one pipe for each reader, with tee, or use temp() in place of pipe().",
            place,
        )


def _check_alike(pipeline: tuple[Job, ...]) -> None:
    if buffered := next((job for job in pipeline if job.rule.buffer), None):
        problem = f"{buffered.id} has a pipe, which cannot be staged through its buffer"
        raise JobyardError(problem, "Use temp(), or leave out the buffer.", buffered.rule.place)
    sites = {job.rule.site for job in pipeline}
    groups = {job.rule.group_of(job) for job in pipeline if job.rule.group}
    if len(sites) > 1 or len(groups) > 1:
        noun = "sites" if len(sites) > 1 else "groups"
        raise JobyardError(
            f"pipes connect {abridge(job.id for job in pipeline)}, which name different {noun}",
            "They run on one node, so give them all the same.",
            pipeline[0].rule.place,
        )


def _check_no_waiting(graph: Graph, jobs: Sequence[Job]) -> None:
    """Refuse a cycle in the graph, with each pipeline taken as one job."""
    sorter: TopologicalSorter[tuple[Job, ...]] = TopologicalSorter()
    for job in jobs:
        unit = graph.pipelines.get(job, (job,))
        awaited = job.parents
        if len(unit) > 1:
            makers = ((path, graph.producers.get(path)) for path in job.inputs)
            awaited = *job.after, *(by for path, by in makers if by and path not in pipes_of(by))
        sorter.add(unit, *(graph.pipelines.get(parent, (parent,)) for parent in awaited))
    try:
        sorter.prepare()
    except CycleError as error:
        pipeline = next(unit for unit in error.args[1] if len(unit) > 1)
        raise JobyardError(
            f"pipes connect {abridge(job.id for job in pipeline)}, so they start together, but "
            "one of them also waits for another to end",
            "Pass everything between them through pipes, or use temp() in place of pipe().",
            pipeline[0].rule.place,
        ) from None
