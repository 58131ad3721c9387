"""The jobs that a run's targets need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from msgspec import Struct

from jobyard.model.job import Job

if TYPE_CHECKING:
    from jobyard.plan.resolve import Resolver


class Graph(Struct):
    jobs: list[Job]  # after their parents, but for those that were found in mid-run
    producers: dict[str, Job]  # by output; also by any input that lies in an output folder
    temporary: set[str]  # outputs to delete after their last reader
    pipelines: dict[Job, tuple[Job, ...]] = {}  # for each end of a pipe, all that start with it
    resolver: Resolver | None = None  # if it has provisional jobs, or had
    builds: dict[str, Job] = {}  # by id, the jobs that were added to build others' software
    asked_for: Sequence[Sequence[str]] = ()  # paths
    default_jobs: Sequence[Job] = ()  # those that are targets without being asked for


def output_holding(producer: Job, path: str) -> str:
    """`path` itself, or the output folder that it lies in."""
    if path in producer.outputs:
        return path
    return next(output for output in producer.outputs if path.startswith(output + "/"))


def parents_first(
    jobs: Collection[Job], parents_of: Callable[[Job], Iterable[Job]] = attrgetter("parents")
) -> list[Job]:
    """The same jobs, moved no more than that takes. They must form no cycle."""
    left, ordered = set(jobs), []
    for root in jobs:
        trail = [(root, iter(parents_of(root)))] if root in left else []
        while trail:
            job, parents = trail[-1]
            left.discard(job)
            if parent := next(filter(left.__contains__, parents), None):
                trail.append((parent, iter(parents_of(parent))))
            else:
                ordered.append(trail.pop()[0])
    return ordered
