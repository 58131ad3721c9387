"""What each attempt used, and how much of its time counted."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Final

from msgspec import Struct

from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Attempt, State
from jobyard.model.units import MIB, format_duration, format_size

MEMORY_MARGIN: Final = 1.25
TIME_MARGIN: Final = 1.5


class Account(Struct, gc=False):
    """One attempt, as `history` and `record` show it. Times are in seconds and sizes in bytes."""

    job: str
    rule: str
    run: int
    attempt: int
    state: State  # where the job went next
    cause: Cause | None
    exit_code: int | None
    signal: int | None
    core_file: str | None
    detail: str
    node: str | None
    started: float | None
    ended: float | None
    cores: int
    gpus: float
    memory: int | None
    time: float | None
    wall: float
    cpu: float
    peak_memory: int
    suspended: float
    committed: float
    wasted: float
    committed_core_seconds: float
    wasted_core_seconds: float
    command: str


class RuleAccount(Struct):
    rule: str
    attempts: int
    done: int
    cores: int
    used_cores: float
    suggested_cores: int | None
    memory: int | None
    peak_memory: int
    suggested_memory: int | None
    time: float | None
    longest: float
    suggested_time: float | None
    committed: float
    wasted: float
    committed_core_seconds: float
    wasted_core_seconds: float
    peak_memory_job: str | None
    longest_job: str

    @property
    def suggestion(self) -> str:
        """The suggested resources, as they would be written in the rule."""
        if not self.done:
            return "none has finished"
        parts = [f"cores={self.suggested_cores}"]
        if self.suggested_memory:
            parts.append(f'memory="{format_size(self.suggested_memory)}"')
        return ", ".join([*parts, f'time="{format_duration(self.suggested_time or 0)}"'])


def account(attempt: Attempt) -> Account:
    order, asked = attempt.order, attempt.order.resources
    ended = attempt.outcome
    used = ended or Outcome(Cause.SUCCESS)
    ran = max(0.0, used.wall - used.suspended)
    committed = ran if attempt.verdict is State.DONE else min(ran, used.saved_after)
    cores = sum(part.cores * part.nodes for part in (asked, *asked.components))
    return Account(
        job=order.job,
        rule=order.rule,
        run=attempt.run,
        attempt=order.number,
        state=attempt.verdict or (State.RUNNING if attempt.started else State.QUEUED),
        cause=ended.cause if ended else None,
        exit_code=used.exit_code,
        signal=used.signal,
        core_file=used.core_file,
        detail=used.detail,
        node=attempt.node,
        started=attempt.started,
        ended=round(attempt.started + ended.wall, 3) if attempt.started and ended else None,
        cores=cores,
        gpus=asked.value_of("gpus"),
        memory=asked.memory or None,
        time=asked.time,
        wall=used.wall,
        cpu=round(used.user_cpu + used.system_cpu, 4),
        peak_memory=used.peak_memory,
        suspended=used.suspended,
        committed=round(committed, 4),
        wasted=round(ran - committed, 4),
        committed_core_seconds=round(committed * cores, 4),
        wasted_core_seconds=round((ran - committed) * cores, 4),
        command=order.executable.shown,
    )


def summarise(accounts: Iterable[Account]) -> list[RuleAccount]:
    by_rule = defaultdict(list)
    for one in accounts:
        if one.cause is not None:
            by_rule[one.rule].append(one)
    return [_summarise_rule(rule, group) for rule, group in by_rule.items()]


def _summarise_rule(rule: str, accounts: list[Account]) -> RuleAccount:
    """Sum up one rule's attempts, and suggest its resources.

    Memory and time must hold every attempt, since one that failed needed at least what it used.
    """
    done = [one for one in accounts if one.state is State.DONE]
    sample = done or accounts
    latest = max(accounts, key=lambda one: (one.run, -one.attempt))
    largest = max(accounts, key=lambda one: one.peak_memory)
    # A lost attempt's time runs until the loss was noticed.
    timed = [one for one in accounts if one.cause is not Cause.NODE_LOST] or accounts
    slowest = max(timed, key=lambda one: one.wall - one.suspended)
    peak, longest = largest.peak_memory, slowest.wall - slowest.suspended
    ran = sum(one.wall - one.suspended for one in sample)
    used_cores = sum(one.cpu for one in sample) / ran if ran else 0.0
    memory = _round_up(max(peak * MEMORY_MARGIN, 64 * MIB) / MIB) * MIB
    return RuleAccount(
        rule=rule,
        attempts=len(accounts),
        done=len(done),
        cores=latest.cores,
        used_cores=round(used_cores, 2),
        suggested_cores=max(1, math.ceil(used_cores - 0.2)) if done else None,
        memory=latest.memory,
        peak_memory=peak,
        suggested_memory=memory if done and peak else None,
        time=latest.time,
        longest=round(longest, 3),
        suggested_time=_round_up(longest * TIME_MARGIN / 60) * 60.0 if done else None,
        committed=round(sum(one.committed for one in accounts), 3),
        wasted=round(sum(one.wasted for one in accounts), 3),
        committed_core_seconds=round(sum(one.committed_core_seconds for one in accounts), 3),
        wasted_core_seconds=round(sum(one.wasted_core_seconds for one in accounts), 3),
        peak_memory_job=largest.job if peak else None,
        longest_job=slowest.job,
    )


def _round_up(amount: float) -> int:
    """Round up to three significant bits, which gives figures such as 5, 12, 640 and 1536."""
    step = 1 << max(0, math.ceil(amount).bit_length() - 3)
    return max(1, math.ceil(amount / step)) * step
