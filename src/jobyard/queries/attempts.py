"""Find the attempts that belong to a job: its own, and those that made its outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from jobyard.model.records import Attempt, JobRecord
from jobyard.plan.choosing import choose


def attempts_of(
    records: Iterable[JobRecord], attempts: Collection[Attempt]
) -> dict[str, list[Attempt]]:
    """For each job's id, its attempts, with those from before its rule was renamed."""
    found: dict[str, list[Attempt]] = {}
    owners: dict[frozenset[str], str] = {}
    for record in records:
        found[record.id] = []
        if record.result:
            owners[frozenset([state.path for state in record.result.outputs])] = record.id
    for order in (attempt.order for attempt in attempts if attempt.order.job in found):
        owners.setdefault(frozenset(order.outputs), order.job)
    owners.pop(frozenset(), None)
    for attempt in attempts:
        for job in {attempt.order.job, owners.get(frozenset(attempt.order.outputs), "")}:
            if job in found:
                found[job].append(attempt)
    return found


def choose_attempts(
    words: Iterable[str], records: Collection[JobRecord], attempts: Sequence[Attempt]
) -> list[Attempt]:
    """Pick the attempts that an id, a rule, a pattern or an output stands for, oldest first."""
    chosen: list[Attempt] = []
    for word in words:
        found = choose([word], attempts, _names, lambda one: one.order.outputs, strict=False)
        jobs = choose(
            [word], records, lambda one: (one.id, one.rule), lambda _: (), strict=not found
        )
        chosen += chain(found, *attempts_of(jobs, attempts).values())
    tokens = {attempt.order.token for attempt in chosen}
    return [attempt for attempt in attempts if attempt.order.token in tokens]


def _names(attempt: Attempt) -> tuple[str, str]:
    return attempt.order.job, attempt.order.rule
