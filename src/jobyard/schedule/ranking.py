"""Order jobs by priority and by the longest chain of work that waits for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from jobyard.model.records import JobRecord
from jobyard.schedule.task import Task

SHORT: Final = 0.05  # seconds; the times of jobs this short are noise, and count as equal


def typical_times(records: Iterable[JobRecord]) -> dict[str, float]:
    """The mean remembered time of each rule."""
    times = defaultdict(list)
    for record in records:
        if record.seconds is not None:
            times[record.rule].append(record.seconds)
    return {rule: sum(seconds) / len(seconds) for rule, seconds in times.items()}


def rank(tasks: Sequence[Task], typical: Mapping[str, float]) -> None:
    """Set each job's estimate, rank and priority. `tasks` must come after their parents."""
    for task in tasks:
        estimate = task.record.seconds
        if estimate is None:
            declared = task.resources.time
            # Jobs that declare different times are not alike, whatever their rule.
            varies = declared and task.job.rule.resources_vary
            estimate = declared if varies else typical.get(task.record.rule, declared)
        task.estimate = None if estimate is None else max(estimate, SHORT)
    known = [task.estimate for task in tasks if task.estimate is not None]
    unknown = sum(known) / len(known) if known else 1.0
    for task in reversed(tasks):
        task.rank = task.estimate or unknown
        inherited = 0
        if task.children:
            task.unlocks = max([(child.priority, child.rank) for child in task.children])
            inherited = task.unlocks[0]
            task.rank += max([child.rank for child in task.children])
        declared_priority = task.job.rule.priority
        task.priority = inherited if declared_priority is None else declared_priority
