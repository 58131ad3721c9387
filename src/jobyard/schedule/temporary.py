"""Track who has yet to read each temporary file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from jobyard.model.job import Job
from jobyard.plan.graph import Graph
from jobyard.schedule.provisional import ProvisionalJobs
from jobyard.schedule.task import Task


class Readers:
    """Tracks the readers of every output of a job with a temporary one, as all are remade."""

    def __init__(self, graph: Graph) -> None:
        self.keeps_for_provisional = True  # whether a file stays for jobs that may yet read it
        self._graph = graph
        self._makers = {graph.producers[path] for path in graph.temporary | graph.cleaned}
        self._unfinished: dict[str, dict[Task, None]] = {}
        self._provisional = ProvisionalJobs()
        self._kept: dict[Task, dict[str, None]] = {}  # for each provisional job

    def add(self, task: Task) -> None:
        for path in self._read_by(task.job):
            self._unfinished.setdefault(path, {})[task] = None
        if task.job.provisional:
            self._provisional.add(task)
            self._kept[task] = dict.fromkeys(self._read_by(task.job))

    def grow(self, task: Task, jobs: Iterable[Job], tasks: Iterable[Task]) -> list[str]:
        """Add the `jobs` that a provisional job needs. Returns the files it no longer keeps."""
        temporary = self._graph.temporary
        self._makers.update(job for job in jobs if not temporary.isdisjoint(job.outputs))
        self._provisional.remove(task)
        kept = self._kept.pop(task)
        for path in kept:
            self._unfinished.get(path, {}).pop(task, None)
        for one in (*tasks, task):
            self.add(one)
        return [path for path in kept if self.is_spent(path)]

    def finish(self, task: Task) -> list[str]:
        """Drop a job that is done. Returns the temporary files that nothing needs any more."""
        if not self._makers:
            return []
        read = list(self._read_by(task.job))
        for path in read:
            self._unfinished.get(path, {}).pop(task, None)
        return [path for path in dict.fromkeys((*read, *task.job.outputs)) if self.is_spent(path)]

    def is_spent(self, path: str) -> bool:
        """Whether a temporary file can go. One kept for a provisional job is returned by `grow`."""
        if path not in self._graph.temporary or self._unfinished.get(path):
            return False
        if self._kept and self.keeps_for_provisional:
            if keeper := self._provisional.related_to(self._graph.producers[path]):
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
        for path in self._graph.outputs_read_by(job) if self._makers else ():
            if self._graph.producers[path] in self._makers:
                yield path
