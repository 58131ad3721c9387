"""The policy that acts on time and on the number of starts, rather than on an ending."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Final

from msgspec import Struct

from jobyard.model.errors import count
from jobyard.model.outcome import Cause
from jobyard.model.policy import Action, PeriodicStatus
from jobyard.model.records import State
from jobyard.model.units import format_duration
from jobyard.schedule.exit_policy import has_starts_left
from jobyard.schedule.task import Task

_SHORTEST_HOLD: Final = 0.1  # seconds; a hold and a release cannot chase each other in one instant
_IMMINENT: Final = 60.0


class Deadline(Struct, frozen=True):
    time: float
    action: Action
    reason: str
    cause: Cause | None = None
    is_awaited: bool = False  # the run does not end before it


def next_deadline(task: Task) -> Deadline | None:
    """The first thing that the policy will do if the job stays as it is."""
    return min(_deadlines(task), key=lambda deadline: deadline.time, default=None)


def too_many_starts(task: Task) -> tuple[Action, str] | None:
    """Find the action for a job that has started too often, when an attempt has not ended it."""
    starts = task.record.attempts
    for action in Action.REMOVE, Action.HOLD:
        for clause in task.policy.periodic:
            counts_starts = (clause.action, clause.measure) == (action, "starts")
            if counts_starts and not callable(clause.limit) and starts >= clause.limit:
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
        if start is None or (clause.action is Action.RELEASE and not _may_release(task)):
            continue
        limit = (
            clause.limit(_standing(task, clause.measure, start))
            if callable(clause.limit)
            else clause.limit
        )
        if limit is None:
            continue
        reason = clause.reason or f"it was {clause.measure} for {format_duration(limit)}"
        if clause.measure == "held":
            limit = max(limit, _SHORTEST_HOLD)
        is_imminent = clause.measure == "held" and callable(clause.limit) and limit <= _IMMINENT
        is_awaited = is_imminent or clause.action is Action.RELEASE
        if clause.completes_hold:
            reason, is_awaited = record.reason, True
        yield Deadline(start + limit, clause.action, reason, is_awaited=is_awaited)
    if policy.not_before is None or policy.start_window is None or record.excused:
        return
    if task.idle_since is not None:
        closes = policy.not_before + policy.start_window
        reason = f"missed start: its window closed at {moment(closes)}"
        chosen = (one.action for one in policy.on_exit if one.when is Cause.MISSED_START)
        action = next(chosen, None)
        if action is not Action.REMOVE and action is not Action.FAIL:
            action = Action.HOLD
        yield Deadline(closes, action, reason, Cause.MISSED_START)


def _standing(task: Task, state: str, since: float) -> PeriodicStatus:
    record = task.record
    starts = record.attempts - (record.state is State.QUEUED) if record.in_series else 0
    cause = record.cause if record.in_series else None
    return PeriodicStatus(state, since, starts, cause, record.exit_status, record.by_user)


def _may_release(task: Task) -> bool:
    """Whether a policy may release the job: not from a person's hold, and not for ever."""
    return not task.record.by_user and has_starts_left(task)
