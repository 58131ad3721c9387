"""Catch up with all that happened while no controller was watching."""

from __future__ import annotations

from jobyard.control.books import Books
from jobyard.control.link import Link
from jobyard.model import messages
from jobyard.model.errors import count
from jobyard.model.job import LOCAL
from jobyard.model.messages import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import IN_FLIGHT, Allocation, Attempt, JobRecord, State
from jobyard.schedule.exit_policy import Verdict
from jobyard.store.store import Store
from jobyard.worker.mailbox import Reader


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
    books.settle()


def _replay(books: Books, link: Link) -> int:
    """Returns how many attempts the store had not known of."""
    orders: dict[int, Order] = {}
    inbox: Reader[messages.Instruction] = Reader(link.spool.inbox, messages.Instruction)
    for message in inbox.read():
        if type(message) is messages.Orders:
            orders.update((order.token, order) for order in message.orders)
        elif type(message) is messages.Terms:
            link.allocation.site = link.allocation.site or message.site
    link.allocation.site = link.allocation.site or LOCAL
    books.store.allocations[link.allocation.name] = link.allocation
    restored = 0

    def restore(token: int) -> None:
        nonlocal restored
        order = orders.get(token)
        if order and token not in books.open and _is_unsettled(books, order):
            books.resume(Attempt(order, link.allocation.name, 0), link)
            restored += 1

    entries = link.journal.read()
    for entry in entries:
        if isinstance(entry, messages.Started | messages.Receipt):
            restore(entry.token)
        elif type(entry) is messages.Returned:
            for token in entry.tokens:
                if token not in books.open:
                    orders.pop(token, None)
        books.enter(link, entry)
    if not link.over:
        for token in orders:
            restore(token)
    for token in link.tokens - orders.keys():  # stored, but never sent
        books.give_back(token)
    if link.allocation.closed and not link.over:
        books.lose(link, Outcome(Cause.NODE_LOST))
    books.report_damage(link)
    books.settle()
    return restored


def _is_unsettled(books: Books, order: Order) -> bool:
    record = books.records.get(order.job)
    if record is None or order.token > record.token:
        return True
    return order.token == record.token and record.state in IN_FLIGHT
