"""Track who has yet to read each temporary file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from jobyard.model.job import Job
from jobyard.plan.graph import Graph, output_holding
from jobyard.schedule.task import Task
from jobyard.schedule.unknowns import Unknowns


class Readers:
    """Covers every output of a job that has a temporary one, since all are remade with it."""

    def __init__(self, graph: Graph) -> None:
        self.foresees = True  # a file is kept for jobs that are not yet known, and may read it
        self._graph = graph
        self._makers = {graph.producers[path] for path in graph.temporary}
        self._unfinished: dict[str, dict[Task, None]] = {}
        self._unknowns = Unknowns()
        self._kept: dict[Task, dict[str, None]] = {}  # for each provisional job

    def add(self, task: Task) -> None:
        for path in self._read_by(task.job):
            self._unfinished.setdefault(path, {})[task] = None
        if task.job.provisional:
            self._unknowns.add(task)
            self._kept[task] = dict.fromkeys(self._read_by(task.job))

    def grow(self, task: Task, jobs: Iterable[Job], tasks: Iterable[Task]) -> list[str]:
        """A provisional job has brought in `jobs`. Returns the files that it no longer keeps."""
        temporary = self._graph.temporary
        self._makers.update(job for job in jobs if not temporary.isdisjoint(job.outputs))
        self._unknowns.remove(task)
        kept = self._kept.pop(task)
        for path in kept:
            self._unfinished.get(path, {}).pop(task, None)
        for one in (*tasks, task):
            self.add(one)
        return [path for path in kept if self.is_spent(path)]

    def finish(self, task: Task) -> list[str]:
        """The temporary files that nothing needs, now that this job is done."""
        if not self._makers:
            return []
        read = list(self._read_by(task.job))
        for path in read:
            self._unfinished.get(path, {}).pop(task, None)
        return [path for path in dict.fromkeys((*read, *task.job.outputs)) if self.is_spent(path)]

    def is_spent(self, path: str) -> bool:
        """One that is only kept for unknown jobs comes back from `grow`."""
        if path not in self._graph.temporary or self._unfinished.get(path):
            return False
        if self._kept and self.foresees:
            if keeper := self._unknowns.related_to(self._graph.producers[path]):
                self._kept[keeper][path] = None
            return not keeper
        return True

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
