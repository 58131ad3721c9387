"""How far a receipt from another machine can be taken at its word."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from msgspec import structs

from jobyard.model.files import PROTECTED
from jobyard.model.fingerprint import UNDECIDED
from jobyard.model.messages import Order, Receipt
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import JobRecord, State
from jobyard.schedule.exit_policy import Verdict
from jobyard.worker.observe import observe

_NEAR_THE_LIMIT: Final = 0.5


def is_doubtful(order: Order, receipt: Receipt) -> bool:
    """Whether the scheduler may know better. Any other receipt is settled without asking it."""
    outcome = receipt.outcome
    measured = bool(outcome.peak_memory)  # the sh stand-in neither measures nor ends a tree
    if outcome.cause in (Cause.SIGNAL, Cause.PREEMPTED) or (outcome.exit_code or 0) > 128:
        return outcome.cause not in (Cause.OUT_OF_MEMORY, Cause.OUT_OF_TIME)
    if outcome.cause is not Cause.SUCCESS and not measured:
        return True
    # A child may have been killed for memory, unnoticed by a parent that then exited 0.
    asked = order.resources.memory
    near = not measured or outcome.peak_memory >= asked * _NEAR_THE_LIMIT
    exited = outcome.cause in (Cause.SUCCESS, Cause.EXIT_CODE)
    return bool(asked) and near and exited and not receipt.vouched


def is_overruled(outcome: Outcome, verdict: Cause) -> bool:
    """A job that finished stays finished if its node then fails, or its time then runs out."""
    return outcome.cause is not Cause.SUCCESS or verdict is Cause.OUT_OF_MEMORY


def unless_parent_failed(
    verdict: Verdict, order: Order, records: Mapping[str, JobRecord]
) -> Verdict:
    """A job that was submitted ahead went by its parents' receipts, which may be overruled."""
    for parent in order.awaited:
        record = records.get(parent.job)
        if not record or not record.result or record.result.token != parent.token:
            return Verdict(State.WAITING, f"it ran after an attempt of {parent.job} that failed")
    return verdict


def complete_fingerprint(order: Order, records: Mapping[str, JobRecord]) -> None:
    """Fill in what the parents of a job that was submitted ahead have made."""
    fingerprint = order.fingerprint
    assert fingerprint
    results = {
        parent.job: result
        for parent in order.parents
        if (record := records.get(parent.job))
        and (result := record.result)
        and result.token == parent.token
    }
    made = {state.path: state for result in results.values() for state in result.outputs}
    whole = len(results) == len(order.parents)
    for path, digest in fingerprint.inputs.items():
        if digest == UNDECIDED:
            state = made.get(path) or (observe(path) if whole else None)
            fingerprint.inputs[path] = state.digest if state else "unproven"
    for job, version in fingerprint.after.items():
        if version == UNDECIDED:
            fingerprint.after[job] = results[job].version if job in results else "unproven"


def unprotected(order: Order) -> Order:
    """For looking at outputs without changing their modes."""
    return structs.replace(order, marks=tuple(mark & ~PROTECTED for mark in order.marks))
