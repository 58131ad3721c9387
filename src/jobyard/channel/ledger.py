"""Which of a pilot's orders are open, and which files each lets it read and write."""

from __future__ import annotations

from collections.abc import Iterable

from jobyard.channel import mirror
from jobyard.model.files import folders_above, is_inside
from jobyard.model.layout import Spool
from jobyard.model.messages import Message, Order, Orders, Receipt, Returned


class Ledger:
    """The orders that the first `stored` bytes of the journal have not ended."""

    def __init__(self, spool: Spool, stored: int) -> None:
        self.open: dict[int, Order] = {}
        self._inbox = spool.inbox
        self._offset = 0
        self._ended: set[int] = set()
        offset = 0
        while data := mirror.read_lines(spool.journal, offset)[: stored - offset]:
            offset += len(data)
            for _, entry in mirror.parse(data, mirror.JOURNAL):
                self._ended.update(ended_by(entry))
        self.catch_up()
        self._ended.clear()

    def catch_up(self) -> None:
        while data := mirror.read_lines(self._inbox, self._offset):
            self._offset += len(data)
            for order in orders_in(data):
                if order.token not in self._ended:
                    self.open[order.token] = order

    def find(self, token: int) -> Order | None:
        if token not in self.open:
            self.catch_up()
        return self.open.get(token)


def orders_in(lines: bytes) -> Iterable[Order]:
    for _, message in mirror.parse(lines, mirror.INBOX):
        if isinstance(message, Orders):
            yield from message.orders


def ended_by(entry: Message | None) -> list[int]:
    if isinstance(entry, Receipt):
        return [entry.token]
    return entry.tokens if isinstance(entry, Returned) else []


def needs(order: Order) -> dict[str, str]:
    """What goes to the pilot, with each input's digest."""
    named = {**order.inputs, order.function: "", order.checkpoint_folder: ""}
    if order.cargo:
        named = dict.fromkeys(order.cargo.arrivals(), "") | named
    named |= dict.fromkeys(order.attachments, "")
    return {path: digest for path, digest in named.items() if is_inside(path)}


def outputs_of(order: Order) -> list[str]:
    """Those that are copied, less any that lies within another."""
    inside = dict.fromkeys(filter(is_inside, order.files))
    return [path for path in inside if not any(one in inside for one in folders_above(path))]


def products(order: Order, spool: Spool) -> list[str]:
    """What may come back."""
    extras = order.checkpoint_folder, large_log(spool, order.token)
    cargo = [order.cargo.folder] if order.cargo else []
    return [*outputs_of(order), *filter(is_inside, extras), *cargo]


def large_log(spool: Spool, token: int) -> str:
    return f"{spool.stem}.{token}.log"
