"""Track who has yet to read each temporary file."""

from __future__ import annotations

from collections.abc import Iterator

from jobyard.model.job import Job
from jobyard.plan.graph import Graph, output_holding
from jobyard.schedule.task import Task


class Readers:
    """Covers every output of a job that has a temporary one, since all are remade with it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._makers = {graph.producers[path] for path in graph.temporary}
        self._unfinished: dict[str, dict[Task, None]] = {}

    def add(self, task: Task) -> None:
        for path in self._read_by(task.job):
            self._unfinished.setdefault(path, {})[task] = None

    def finish(self, task: Task) -> list[str]:
        """The temporary files that nothing needs, now that this job is done."""
        if not self._makers:
            return []
        read = list(self._read_by(task.job))
        for path in read:
            self._unfinished.get(path, {}).pop(task, None)
        return [path for path in dict.fromkeys((*read, *task.job.outputs)) if self.is_spent(path)]

    def is_spent(self, path: str) -> bool:
        return path in self._graph.temporary and not self._unfinished.get(path)

    def of(self, producer: Job) -> list[Task]:
        return list({t: None for path in producer.outputs for t in self._unfinished.get(path, ())})

    def share(self, path: str) -> float:
        """How much of a file one reader frees."""
        readers = self._unfinished.get(path)
        return 1 / len(readers) if readers and path in self._graph.temporary else 0.0

    def _read_by(self, job: Job) -> Iterator[str]:
        for path in job.inputs if self._makers else ():
            if (producer := self._graph.producers.get(path)) in self._makers:
                assert producer
                yield output_holding(producer, path)
