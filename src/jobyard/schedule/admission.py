"""Decide which job gets space in a shared pool, and whose staged data gives way to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Final

from msgspec import structs

from jobyard.model.pool import Pool
from jobyard.model.pool_ledger import Answer, BufferPhase, Entry, Ledger, SpaceAnswer
from jobyard.schedule.tally import Tally
from jobyard.schedule.task import Task

_UNKNOWN: Final = 60.0  # seconds that a job is taken to last, with nothing to go by
_MARGIN: Final = 30.0  # by which two runs' estimates must differ for one to overrule the other
_ABANDONED: Final = 86400.0  # how far off the start is of a job whose run has gone


def admit(
    ledger: Ledger,
    pool: Pool,
    request: Entry,
    room: int,
    now: float,
    is_abandoned: Callable[[Entry], bool],
) -> Answer:
    """Grant the request, or give it its place in the queue. Repeating this changes nothing."""
    known = ledger.entries.get(request.key)
    if known and known.state is not BufferPhase.PENDING:
        return Answer(SpaceAnswer.START)
    entry = structs.replace(request, seen=now)
    answer = ledger.answer(pool, entry, room, now, is_abandoned)
    if answer.reply is SpaceAnswer.START:
        ledger.grant(pool, entry, now)
    elif answer.final or answer.stuck:
        ledger.entries.pop(entry.key, None)
    else:
        ledger.entries[entry.key] = entry
        for victim in victims(ledger, entry, answer.short, now, is_abandoned):
            victim.state, victim.error = BufferPhase.TEARDOWN, f"revoked for {entry.title}"
    return answer


def victims(
    ledger: Ledger, entry: Entry, short: int, now: float, is_abandoned: Callable[[Entry], bool]
) -> list[Entry]:
    """Choose staged buffers to revoke for this entry: enough of them, or none.

    Only those that will be used later than it are chosen, the latest first.
    """
    short -= sum(one.size for one in ledger.holders() if one.state is BufferPhase.TEARDOWN)
    candidates = []
    for other in ledger.holders() if short > 0 else ():
        if other.state is not BufferPhase.STAGED_IN or other.name or not other.size:
            continue
        gone = is_abandoned(other)
        if gone and other.owner.user != entry.owner.user:
            continue  # no one is there who could delete it
        use = now + _ABANDONED if gone else other.expected
        if use > max(now, entry.expected) + _MARGIN * (other.project != entry.project):
            candidates.append((use, other.key, other))
    chosen = []
    for *_, other in sorted(candidates, reverse=True):
        chosen.append(other)
        if (short := short - other.size) <= 0:
            return chosen
    return []


def expected_starts(
    queue: Sequence[Task], running: Iterable[Task], cores: int, tally: Tally, now: float
) -> list[float]:
    """Estimate when each job starts, in this order, as cores come free. The times increase."""

    def length(task: Task) -> float:
        rule = tally.rules.get(task.record.rule)
        return (rule and rule.mean) or task.estimate or _UNKNOWN

    ends = [now] * cores
    for task in running:
        _occupy(ends, task, max(task.began + length(task), now + length(task) / 10))
    starts, start = [], now
    for task in queue:
        start = max(start + 1e-3, ends[min(task.resources.cores, cores) - 1])
        _occupy(ends, task, start + length(task))
        starts.append(start)
    return starts


def _occupy(ends: list[float], task: Task, until: float) -> None:
    taken = min(task.resources.cores, len(ends))
    ends[:taken] = [until] * taken
    ends.sort()
