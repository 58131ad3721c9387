"""Catch up with all that happened while no controller was watching."""

from __future__ import annotations

import os
from typing import TypeVar

from jobyard.control.completion import Completion
from jobyard.control.tracker import AttemptTracker
from jobyard.model import messages
from jobyard.model.errors import count
from jobyard.model.files import is_url
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.job import LOCAL
from jobyard.model.order import ORDER_LOST, Executable, Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import (
    IN_FLIGHT,
    AllocationKind,
    AllocationRecord,
    Attempt,
    FileAccess,
    State,
)
from jobyard.model.resources import Resources
from jobyard.schedule.exit_policy import Verdict
from jobyard.sites.allocations import Allocation
from jobyard.system.mailbox import HOLE_PATIENCE, Reader
from jobyard.system.observe import is_unchanged
from jobyard.system.process_id import owner_of

T = TypeVar("T")


def recover(attempts: AttemptTracker, completion: Completion) -> None:
    """Open the allocations and attempts that were left, and replay their journals."""
    store, allocations = attempts.store, attempts.allocations
    stored = list(store.read("attempts", Attempt, "WHERE open"))
    for found in store.unclosed_allocations():
        allocations.add(found)
    if store.damage:
        attempts.notice(f"{store.damage}. Whatever the receipts prove is restored from them.")
    for attempt in stored:
        if attempt.allocation not in allocations:
            token, _, index = attempt.allocation.partition("/")
            allocations.add(AllocationRecord(token, int(index), LOCAL, 0.0))
        if _is_unsettled(attempts, attempt.order):
            attempts.resume(attempt, allocations[attempt.allocation])
        else:
            store.delete_attempt(attempt.order.token)
    restored = 0
    for allocation in list(allocations.values()):
        restored += _replay(attempts, completion, allocation)
        completion.complete_attempts(cleans_up=False)
    if restored and not store.damage:
        attempts.notice(
            f"The store had lost its record of {count(restored, 'attempt')}, as happens when its "
            "last writes are torn or the file is deleted. It was restored from the receipts."
        )
    for record in attempts.records.values():
        if record.state in IN_FLIGHT and record.token not in attempts.open:
            task = attempts.task_for(record)
            attempts.scheduler.end(task, Outcome(Cause.NODE_LOST), Verdict(State.WAITING))
    completion.complete_attempts()


def _replay(attempts: AttemptTracker, completion: Completion, allocation: Allocation) -> int:
    """Apply an allocation's inbox and journal. Returns how many attempts the store had lost."""
    orders: dict[int, Order] = {}
    inbox = allocation.sent()
    for message in _read_all(attempts, inbox, allocation):
        if type(message) is messages.Orders:
            orders.update((order.token, order) for order in message.orders)
        elif type(message) is messages.WorkerSettings and not allocation.record.site:
            allocation.record.site, allocation.record.user = message.site, message.user
            allocation.record.kind = AllocationKind.JOB if message.direct else AllocationKind.PILOT
            allocation.record.files = FileAccess.COPIED if message.sandbox else FileAccess.SHARED
    allocation.record.site = allocation.record.site or LOCAL
    attempts.allocations.save(allocation)
    restored = 0

    def restore(token: int) -> None:
        nonlocal restored
        order = orders.get(token)
        if order and token not in attempts.open and _is_unsettled(attempts, order):
            earlier = record.token if (record := attempts.records.get(order.job)) else 0
            if attempts.has_receipt(earlier) and not attempts.has_failed(earlier):
                completion.complete_attempts(cleans_up=False)  # its result may be of other outputs
            attempts.resume(Attempt(order, allocation.name, 0), allocation)
            attempts.records.change(attempts.records[order.job], requested=order.requested)
            restored += 1
            for mate in order.peers.mates:  # or its pipeline could be completed without them
                restore(mate)

    left = None
    for entry in _read_all(attempts, allocation.journal, allocation):
        if type(entry) is messages.Left:
            left = entry
            continue
        if type(entry) is messages.Started and entry.job and entry.token not in orders:
            orders[entry.token] = _placeholder_order(entry)
        if isinstance(entry, messages.Started | messages.Receipt):
            restore(entry.token)
        elif type(entry) is messages.Returned:
            for token in entry.tokens:
                if token not in attempts.open:
                    orders.pop(token, None)
        attempts.apply_entry(allocation, entry)
    for token in orders:
        restore(token)
    for attempt in allocation.attempts.values():
        _distrust_outputs(attempts, attempt)
    unsent = sorted(allocation.attempts.keys() - orders.keys())
    if inbox.offset and not inbox.damage and not inbox.torn:
        for token in unsent:
            attempts.give_back(token)
    elif (inbox.damage or inbox.torn) and not allocation.record.closed:
        if unsent:  # only the worker knows whether it read them before the damage
            allocation.inbox.add(messages.Stop(unsent, only_waiting=True))
        place = inbox.damage[0] if inbox.damage else inbox.offset
        attempts.notice(f"{inbox.path} is damaged at byte {place}. Its intact orders were kept.")
    if left:
        attempts.apply_entry(allocation, left)
    if allocation.record.closed and not allocation.is_over:
        attempts.ended(allocation, Outcome(Cause.NODE_LOST))
    attempts.report_damage(allocation)
    return restored


def _read_all(attempts: AttemptTracker, reader: Reader[T], allocation: Allocation) -> list[T]:
    try:
        found = reader.read()
    except PermissionError:
        allocation.record.user = allocation.record.user or owner_of(reader.path)
        if allocation.is_mine:
            raise
        return []  # its user's umask keeps us out, so its jobs count as under way
    if reader.is_blocked and not attempts.read_only:
        attempts.notice(
            f"Part of {reader.path} cannot be read yet. Waiting up to {HOLE_PATIENCE:.0f}s for it."
        )
        found += reader.read_patiently()
    return found


def _placeholder_order(start: messages.Started) -> Order:
    """Make up for a lost order. It matches no job, so its attempt is awaited and proves nothing."""
    rule, unknown = start.job.partition("[")[0], Fingerprint("", {}, {}, {})
    return Order(start.token, start.job, rule, 1, Executable(), Resources(), ORDER_LOST, unknown)


def _distrust_outputs(attempts: AttemptTracker, attempt: Attempt) -> None:
    """Drop a job's result if its outputs have changed, since the note of its start may be lost."""
    order = attempt.order
    if attempt.started is None:
        whole = {
            state.path for state in order.replaces if not is_url(state.path) and is_unchanged(state)
        }
        if any(path not in whole and os.path.exists(path) for path in order.outputs):
            record = attempts.records[order.job]
            attempts.records.change(record, node=record.node or "", result=None)


def _is_unsettled(attempts: AttemptTracker, order: Order) -> bool:
    record = attempts.records.get(order.job)
    if record is None or order.token > record.token:
        return True
    return order.token == record.token and record.state in IN_FLIGHT
