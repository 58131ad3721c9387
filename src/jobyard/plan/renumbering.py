"""Let results follow their work, when the items of a numbered list of jobs have moved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count, takewhile

from jobyard.model.job import Job
from jobyard.model.records import IN_FLIGHT, JobRecord, OtherResult
from jobyard.plan.inventory import recipe_of


def moved_results(
    peers: Sequence[Job], records: Mapping[str, JobRecord]
) -> dict[str, OtherResult | None]:
    """By id, the result that each of `NAME[0]`, `NAME[1]`... gets from another, or None for one
    that only gives up its own.

    Only results of the latest run move: a later job may have overwritten the files of older ones.
    """
    name = peers[0].id.rpartition("[")[0]
    known = takewhile(bool, (records.get(f"{name}[{number}]") for number in count()))
    spare = {
        record.id: record.result
        for record in known
        if record and record.result and record.planned and not record.result.outputs
        if not record.forced and record.state not in IN_FLIGHT
    }
    wanting = []
    for job in peers if spare else ():
        code, params, _ = recipe_of(job)
        record = records.get(job.id)
        old = record.result.fingerprint if record and record.result else None
        if old and old.code == code and old.params == params:
            spare.pop(job.id, None)
        elif not (record and record.state in IN_FLIGHT):
            wanting.append((job, (code, frozenset(params.items()))))
    by_work: dict[object, list[OtherResult]] = {}
    for holder, result in reversed(spare.items()):
        work = result.fingerprint.code, frozenset(result.fingerprint.params.items())
        by_work.setdefault(work, []).append(OtherResult(holder, result))
    moved: dict[str, OtherResult | None] = {}
    for job, key in wanting:
        if by_work.get(key) and not job.rule.reads_own_place():
            moved[job.id] = other = by_work[key].pop()
            moved.setdefault(other.job, None)
    return moved
