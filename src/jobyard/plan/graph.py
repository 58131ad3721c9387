"""The jobs that a run's targets need."""

from __future__ import annotations

from msgspec import Struct

from jobyard.model.job import Job


class Graph(Struct):
    jobs: list[Job]  # every job comes after its parents
    producers: dict[str, Job]  # by output; also by any input that lies in an output folder
    temporary: set[str]  # outputs to delete after their last reader


def output_holding(producer: Job, path: str) -> str:
    """`path` itself, or the output folder that it lies in."""
    if path in producer.outputs:
        return path
    return next(output for output in producer.outputs if path.startswith(output + "/"))
