"""Guess which provisional jobs may come to need a job's outputs."""

from __future__ import annotations

from collections.abc import Iterator

from jobyard.model.job import Job
from jobyard.schedule.task import Task

_Value = tuple[str, str] | None  # of a wildcard, with its name; None stands for any


class ProvisionalJobs:
    """Indexes provisional jobs by wildcard. Jobs are unrelated only if they differ in one."""

    def __init__(self) -> None:
        self._by_names: dict[tuple[str, ...], dict[_Value, dict[Task, None]]] = {}
        self._values: dict[Task, tuple[tuple[str, ...], dict[str, str]]] = {}

    def add(self, task: Task) -> None:
        names, values = self._values[task] = task.job.rule.wildcards, _values_of(task.job)
        index = self._by_names.setdefault(names, {})
        for key in _keys(values):
            index.setdefault(key, {})[task] = None

    def remove(self, task: Task) -> None:
        names, values = self._values.pop(task)
        for key in _keys(values):
            del self._by_names[names][key][task]

    def related_to(self, job: Job) -> Task | None:
        """Find the latest job that may need this one's outputs: it will likely be decided last."""
        values = _values_of(job)
        for names, index in self._by_names.items():
            shared = [(name, values[name]) for name in names if name in values]
            fewest = min((index.get(key, {}) for key in (None, *shared)), key=len)
            for task in reversed(fewest):
                if all(self._values[task][1].get(name) == value for name, value in shared):
                    return task
        return None


def _values_of(job: Job) -> dict[str, str]:
    return dict(zip(job.rule.wildcards, job.wildcards, strict=False))


def _keys(values: dict[str, str]) -> Iterator[_Value]:
    yield None
    yield from values.items()
