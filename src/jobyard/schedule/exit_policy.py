"""Decide where a job goes when an attempt has ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from msgspec import Struct

from jobyard.model.errors import count
from jobyard.model.outcome import RAN_OUT_OF, SHARED_MEMORY, Cause, Outcome
from jobyard.model.policy import Action, Ending, Policy
from jobyard.model.records import State
from jobyard.model.units import format_amount, format_duration
from jobyard.schedule.estimates import GROWTH
from jobyard.schedule.sizing import Sizing
from jobyard.schedule.task import Task

DEFAULT_CAP: Final = 4  # times the declared amount
_JITTER: Final = 0.5  # the largest share by which a back-off is lengthened
_WORTHWHILE: Final = 60.0  # seconds; a job that asks for a restart sooner may be going in circles

STATE_AFTER: Final = {
    Action.DONE: State.DONE,
    Action.HOLD: State.HELD,
    Action.REMOVE: State.CANCELLED,
    Action.FAIL: State.FAILED,
}
_NOT_ITS_FAULT: Final = (Cause.NODE_LOST, Cause.PREEMPTED)


class Verdict(Struct, frozen=True, gc=False):
    state: State
    reason: str = ""
    spends_retry: bool = False
    delay: float = 0.0
    raised: tuple[str, float] | None = None


_DONE: Final = Verdict(State.DONE)


def decide(task: Task, outcome: Outcome, sizing: Sizing, jitter: Callable[[], float]) -> Verdict:
    """Apply the job's policy to an outcome."""
    policy, cause = task.policy, outcome.cause
    if cause is Cause.SUCCESS and not policy.on_exit:
        return _DONE
    code = outcome.exit_code if cause is Cause.EXIT_CODE else None
    if cause is Cause.CANCELLED and task.record.intent:  # no clause may make this a success
        return Verdict(task.record.intent, task.record.reason)
    if cause in (Cause.STAGE_IN, Cause.STAGE_OUT):  # the command is not to blame
        return Verdict(State.HELD, str(outcome))
    if outcome.detail == SHARED_MEMORY and not task.is_isolated:  # perhaps a neighbour's fault
        return Verdict(State.WAITING, f"{outcome.detail}; it starts again by itself")
    saved = policy.checkpoint and outcome.exit_code == policy.checkpoint.exit_code
    if saved and cause in (Cause.EXIT_CODE, Cause.OUT_OF_TIME):
        return Verdict(State.WAITING, "it saved a checkpoint")
    if _asks_for_restart(policy, outcome):
        if has_starts_left(task) or made_progress(task, outcome):
            return Verdict(State.WAITING, "it asked to start again")
        return Verdict(State.HELD, "it keeps asking to start again, each time within a minute")
    try:
        action, reason = _chosen_action(policy, outcome, task.record.attempts)
    except Exception as error:
        return Verdict(State.HELD, f"{outcome}; its on_exit predicate raised {error!r}")
    made_nothing = cause is Cause.MISSING_OUTPUT or task.record.state is State.QUEUED
    if action is Action.DONE and made_nothing:
        action = None
    if action is Action.DONE or (
        action is None and (cause is Cause.SUCCESS or code in policy.success_codes)
    ):
        return _DONE
    if action is Action.RETRY:
        return _retry(task, outcome, policy.retries or policy.max_starts - 1, jitter)
    if action:
        return Verdict(STATE_AFTER[action], f"{outcome}; {reason or f'on_exit says {action}'}")
    if cause is Cause.CANCELLED:
        return Verdict(State.CANCELLED, str(outcome))
    if code in policy.stop_codes:
        return Verdict(STATE_AFTER[policy.on_failure], f"{outcome}, which stops retries")
    if cause is Cause.WORKER_CRASHED:
        if task.record.cause is not cause and has_starts_left(task):
            return Verdict(State.WAITING, f"{outcome}; it starts again, spending no retry")
        return Verdict(State.FAILED, f"{outcome}, for the second time in a row")
    if cause in _NOT_ITS_FAULT:
        if has_starts_left(task) or made_progress(task, outcome):
            return Verdict(State.WAITING, f"{outcome}; it starts again, spending no retry")
        return Verdict(State.HELD, f"{outcome}, after {count(task.record.attempts, 'start')}")
    if name := RAN_OUT_OF.get(cause):
        if sizing.can_raise(task, outcome) and has_starts_left(task):
            return Verdict(State.WAITING, f"{outcome}; it starts again with more {name}")
        if getattr(task.resources, name) and not sizing.is_open(task, name):
            return _raise(task, outcome, name, sizing.most(task, name))
    return _retry(task, outcome, policy.retries, jitter)


def has_starts_left(task: Task) -> bool:
    return task.record.attempts - task.record.forgiven < task.policy.max_starts


def made_progress(task: Task, outcome: Outcome) -> bool:
    if _asks_for_restart(task.policy, outcome):
        return outcome.wall >= _WORTHWHILE
    checkpoint = task.policy.checkpoint
    return bool(checkpoint and (outcome.saved_after or outcome.exit_code == checkpoint.exit_code))


def _asks_for_restart(policy: Policy, outcome: Outcome) -> bool:
    causes = Cause.EXIT_CODE, Cause.OUT_OF_TIME, Cause.PREEMPTED
    is_code = policy.restart_code is not None and outcome.exit_code == policy.restart_code
    return is_code and outcome.cause in causes


def _chosen_action(policy: Policy, outcome: Outcome, attempt: int) -> tuple[Action | None, str]:
    exited = outcome.cause in (Cause.SUCCESS, Cause.EXIT_CODE)
    for clause in policy.on_exit:
        if isinstance(clause.when, Cause):
            matches = clause.when is outcome.cause
        elif isinstance(clause.when, int):
            matches = exited and clause.when == outcome.exit_code
        else:
            facts = outcome.exit_code, outcome.signal, attempt, outcome.wall, outcome.peak_memory
            matches = bool(clause.when(Ending(outcome.cause.value, *facts)))
        if matches:
            return clause.action, clause.reason
    return None, ""


def _retry(task: Task, outcome: Outcome, retries: int, jitter: Callable[[], float]) -> Verdict:
    policy, spent = task.policy, task.record.failures
    if spent >= retries:
        tried = f", after {count(task.record.attempts, 'attempt')}" if spent else ""
        return Verdict(STATE_AFTER[policy.on_failure], f"{outcome}{tried}")
    ceiling = max(policy.max_backoff / (1 + _JITTER), policy.backoff)
    delay = min(policy.backoff * 2.0 ** min(spent, 60), ceiling) * (1 + jitter() * _JITTER)
    pause = f" in {format_duration(delay)}" if delay else ""
    reason = f"{outcome}; retry {spent + 1} of {retries}{pause}"
    return Verdict(State.WAITING, reason, spends_retry=True, delay=delay)


def _raise(task: Task, outcome: Outcome, name: str, most: float) -> Verdict:
    had = getattr(task.resources, name)
    declared = getattr(task.declared, name, None) or had
    cap = min(getattr(task.policy, f"max_{name}") or declared * DEFAULT_CAP, most)
    if had >= cap:
        return Verdict(State.HELD, f"{outcome}; its {name} is at the cap")
    amount = min(had * GROWTH, cap)
    shown = format_amount(name, amount)
    return Verdict(State.WAITING, f"{outcome}; it starts again with {shown}", raised=(name, amount))
