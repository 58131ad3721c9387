"""The policy that acts on time and on the number of starts, rather than on an ending."""

from __future__ import annotations

import time
from collections.abc import Iterator

from msgspec import Struct

from jobyard.model.errors import count
from jobyard.model.outcome import Cause
from jobyard.model.policy import Action
from jobyard.model.records import State
from jobyard.model.units import format_duration
from jobyard.schedule.task import Task


class Deadline(Struct, frozen=True):
    time: float
    action: Action
    reason: str
    cause: Cause | None = None


def next_deadline(task: Task) -> Deadline | None:
    """The first thing that the policy will do if the job stays as it is."""
    return min(_deadlines(task), key=lambda deadline: deadline.time, default=None)


def too_many_starts(task: Task) -> tuple[Action, str] | None:
    """Asked when an attempt has ended and the job has not."""
    starts = task.record.attempts
    for action in Action.REMOVE, Action.HOLD:
        for clause in task.policy.periodic:
            if (clause.action, clause.measure) == (action, "starts") and starts >= clause.limit:
                return action, f"it has started {count(starts, 'time')}"
    return None


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _deadlines(task: Task) -> Iterator[Deadline]:
    policy, record = task.policy, task.record
    since = {
        "idle": task.idle_since,
        "running": task.began if record.state is State.RUNNING else None,
        "held": record.since if record.state is State.HELD else None,
    }
    for clause in policy.periodic:
        start = since.get(clause.measure)
        if start is not None and not (clause.action is Action.RELEASE and record.by_user):
            reason = f"it was {clause.measure} for {format_duration(clause.limit)}"
            yield Deadline(start + clause.limit, clause.action, reason)
    if policy.not_before is None or policy.start_window is None or record.excused:
        return
    if task.idle_since is not None:
        closes = policy.not_before + policy.start_window
        reason = f"missed start: its window closed at {moment(closes)}"
        yield Deadline(closes, Action.HOLD, reason, Cause.MISSED_START)
