"""How jobs are tied to one another by temporary files and pipes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from jobyard.model.job import Job
from jobyard.plan.graph import Graph, parents_first


def units_of(graph: Graph, jobs: Sequence[Job]) -> list[tuple[Job, ...]]:
    """List the jobs, parents first, with those of a pipeline as one unit."""
    if not graph.pipelines:
        return [(job,) for job in parents_first(jobs)]
    among = set(jobs)
    units = {
        job: tuple(filter(among.__contains__, graph.pipelines.get(job, (job,)))) for job in jobs
    }

    def parents_of(lead: Job) -> list[Job]:
        return [
            units[parent][0] for job in units[lead] for parent in job.parents if parent in units
        ]

    leads = [job for job in jobs if units[job][0] is job]
    return [units[lead] for lead in parents_first(leads, parents_of)]


def temporary_inputs(graph: Graph, job: Job) -> list[str]:
    return [path for path in dict.fromkeys(graph.outputs_read_by(job)) if path in graph.temporary]


def stuck_with(stuck: list[Job], jobs: Collection[Job], graph: Graph) -> set[Job]:
    """Add to `stuck` the `jobs` that wait for one, or would leave a temporary file waiting."""
    ties: defaultdict[Job, list[Job]] = defaultdict(list)
    for job in jobs:
        for parent in job.parents:
            ties[parent].append(job)
        ties[job] += [graph.producers[path] for path in temporary_inputs(graph, job)]
    found, edge = set(stuck), stuck.copy()
    while edge:
        new = {job for job in ties[edge.pop()] if job in jobs and job not in found}
        found |= new
        edge += new
    return found
