"""The jobs that a run's targets need."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from jobyard.model.job import Job

if TYPE_CHECKING:
    from jobyard.plan.resolve import Resolver


class Graph(Struct):
    jobs: list[Job]  # after their parents, but for those that were found in mid-run
    producers: dict[str, Job]  # by output; also by any input that lies in an output folder
    temporary: set[str]  # outputs to delete after their last reader
    resolver: Resolver | None = None  # if it has provisional jobs, or had


def output_holding(producer: Job, path: str) -> str:
    """`path` itself, or the output folder that it lies in."""
    if path in producer.outputs:
        return path
    return next(output for output in producer.outputs if path.startswith(output + "/"))
