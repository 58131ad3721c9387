"""Lay out jobs that share an allocation, and add up what they need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import chain

from jobyard.model.job import Job
from jobyard.model.resources import Resources

Pipelines = Mapping[Job, tuple[Job, ...]]


def stages_of(jobs: Collection[Job], pipelines: Pipelines) -> list[list[Job]]:
    """Sort jobs into stages that run in turn. A pipeline's jobs are neighbours, writers first."""
    among = dict.fromkeys(jobs)
    parents = {job: [parent for parent in job.parents if parent in among] for job in among}
    units: dict[tuple[Job, ...], list[Job]] = {}
    for job in TopologicalSorter(parents).static_order():
        units.setdefault(pipelines.get(job, (job,)), []).append(job)
    sorter: TopologicalSorter[tuple[Job, ...]] = TopologicalSorter()
    for unit, members in units.items():
        before = (pipelines.get(one, (one,)) for job in members for one in parents[job])
        sorter.add(unit, *(other for other in before if other != unit))
    sorter.prepare()
    stages: list[list[Job]] = []
    while ready := sorter.get_ready():
        by_width: dict[int, list[list[Job]]] = {}
        for unit in ready:
            by_width.setdefault(unit[0].rule.at_once or len(ready), []).append(units[unit])
        for width, some in sorted(by_width.items()):
            stages += ([*chain(*some[n : n + width])] for n in range(0, len(some), width))
        sorter.done(*ready)
    return stages


def combined(stages: Iterable[Sequence[Resources]]) -> Resources:
    """Add up what stages need: amounts within a stage, and times from stage to stage."""
    most: Counter[str] = Counter()
    time: float | None = 0.0
    pin = None
    for stage in stages:
        total: Counter[str] = Counter()
        for one in stage:
            total.update(one.amounts())
            pin = pin or one.pin
        most |= total
        times = [one.time for one in stage if one.time]
        time = time + max(times) if time is not None and len(times) == len(stage) else None
    cores, memory, gpus = (most.pop(name, 0) for name in ("cores", "memory", "gpus"))
    return Resources(cores, memory, gpus, time, tuple(sorted(most.items())), pin=pin)
