"""Catch up with all that happened while no controller was watching."""

from __future__ import annotations

import os

from jobyard.control.books import Books
from jobyard.control.link import Link
from jobyard.model import messages
from jobyard.model.errors import count
from jobyard.model.files import is_url
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.job import LOCAL
from jobyard.model.messages import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import IN_FLIGHT, Allocation, Attempt, JobRecord, State
from jobyard.model.resources import Resources
from jobyard.schedule.exit_policy import Verdict
from jobyard.store.store import Store
from jobyard.worker.mailbox import Reader
from jobyard.worker.observe import is_unchanged


def load_records(store: Store) -> dict[str, JobRecord]:
    return {record.id: record for record in store.read("jobs", JobRecord)}


def recover(books: Books) -> None:
    store = books.store
    stored = list(store.read("attempts", Attempt, "WHERE open"))
    for allocation in store.unclosed_allocations():
        books.links[allocation.name] = Link(allocation)
    if store.damage:
        books.notice(f"{store.damage}. Whatever the receipts prove is restored from them.")
    for attempt in stored:
        if attempt.allocation not in books.links:
            token, _, index = attempt.allocation.partition("/")
            books.links[attempt.allocation] = Link(Allocation(token, int(index), LOCAL, 0.0))
        if _is_unsettled(books, attempt.order):
            books.resume(attempt, books.links[attempt.allocation])
        else:
            store.attempts[attempt.order.token] = None
    restored = sum(_replay(books, link) for link in list(books.links.values()))
    if restored and not store.damage:
        books.notice(
            f"The store had lost its record of {count(restored, 'attempt')}, as happens when its "
            "last writes are torn or the file is deleted. It was restored from the receipts."
        )
    for record in books.records.values():
        if record.state in IN_FLIGHT and record.token not in books.open:
            task = books.task_for(record)
            books.scheduler.end(task, Outcome(Cause.NODE_LOST), Verdict(State.WAITING))
    books.settlement.settle()


def _replay(books: Books, link: Link) -> int:
    """Returns how many attempts the store had not known of."""
    orders: dict[int, Order] = {}
    inbox: Reader[messages.Instruction] = Reader(link.spool.inbox, messages.Instruction)
    for message in inbox.read():
        if type(message) is messages.Orders:
            orders.update((order.token, order) for order in message.orders)
        elif type(message) is messages.Terms and not link.allocation.site:
            allocation = link.allocation
            allocation.site = message.site
            allocation.direct, allocation.staged = message.direct, message.sandbox
    link.allocation.site = link.allocation.site or LOCAL
    books.store.allocations[link.allocation.name] = link.allocation
    restored = 0

    def restore(token: int) -> None:
        nonlocal restored
        order = orders.get(token)
        if order and token not in books.open and _is_unsettled(books, order):
            books.resume(Attempt(order, link.allocation.name, 0), link)
            restored += 1

    left = None
    for entry in link.journal.read():
        if type(entry) is messages.Left:
            left = entry
            continue
        if type(entry) is messages.Started and entry.job and entry.token not in orders:
            orders[entry.token] = _stand_in_for(entry)
        if isinstance(entry, messages.Started | messages.Receipt):
            restore(entry.token)
        elif type(entry) is messages.Returned:
            for token in entry.tokens:
                if token not in books.open:
                    orders.pop(token, None)
        books.enter(link, entry)
    for token in orders:
        restore(token)
    for token in link.tokens:
        _distrust_outputs(books, books.open[token])
    # With a damaged inbox, only the worker's leaving shows what it was never sent.
    if inbox.offset and not inbox.damage and not inbox.torn:
        for token in link.tokens - orders.keys():
            books.give_back(token)
    elif (inbox.damage or inbox.torn) and not link.allocation.closed:
        place = inbox.damage[0] if inbox.damage else inbox.offset
        books.notice(f"{inbox.path} is damaged at byte {place}. Its intact orders were kept.")
    if left:
        books.enter(link, left)
    if link.allocation.closed and not link.over:
        books.lose(link, Outcome(Cause.NODE_LOST))
    books.report_damage(link)
    books.settlement.settle(tidies=False)
    return restored


def _stand_in_for(start: messages.Started) -> Order:
    """For a lost order. It matches no job, so its attempt is awaited and then proves nothing."""
    rule, unknown = start.job.partition("[")[0], Fingerprint("", {}, {}, {})
    return Order(start.token, start.job, rule, 1, "", Resources(), "its order was lost", unknown)


def _distrust_outputs(books: Books, attempt: Attempt) -> None:
    """The note of its start may be lost, so what lies in its outputs' place may be partial."""
    order = attempt.order
    if attempt.started is None:
        whole = {
            state.path for state in order.replaces if not is_url(state.path) and is_unchanged(state)
        }
        if any(path not in whole and os.path.exists(path) for path in order.outputs):
            record = books.records[order.job]
            record.node, record.result = record.node or "", None


def _is_unsettled(books: Books, order: Order) -> bool:
    record = books.records.get(order.job)
    if record is None or order.token > record.token:
        return True
    return order.token == record.token and record.state in IN_FLIGHT
