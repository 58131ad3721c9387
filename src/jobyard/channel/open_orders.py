"""Track which of a pilot's orders are open."""

from __future__ import annotations

from collections.abc import Iterable

from jobyard.channel import mirror
from jobyard.model.layout import Spool
from jobyard.model.messages import Message, Orders, Receipt, Returned, Stop
from jobyard.model.order import Order


class OpenOrders:
    """The orders that the first `stored` bytes of the journal have not ended."""

    def __init__(self, spool: Spool, stored: int) -> None:
        self.open: dict[int, Order] = {}
        self._inbox = spool.inbox
        self._offset = 0
        self._ended: set[int] = set()
        self._stopped: set[int] = set()
        offset = 0
        while data := mirror.read_lines(spool.journal, offset)[: stored - offset]:
            offset += len(data)
            for _, entry in mirror.parse(data, mirror.JOURNAL):
                self._ended.update(_ended_by(entry))
        self.catch_up()
        self._ended.clear()

    def catch_up(self) -> None:
        while data := mirror.read_lines(self._inbox, self._offset):
            self._offset += len(data)
            for _, message in mirror.parse(data, mirror.INBOX):
                if isinstance(message, Stop):
                    self._stopped.update(message.tokens)
                for order in message.orders if isinstance(message, Orders) else ():
                    if order.token not in self._ended:
                        self.open[order.token] = order

    def find(self, token: int) -> Order | None:
        if token not in self.open:
            self.catch_up()
        return self.open.get(token)

    def may_return(self, token: int) -> bool:
        """Whether it is open or was asked back, as is an order whose line is damaged."""
        return self.find(token) is not None or token in self._stopped

    def close(self, entry: Message | None) -> None:
        """Forget the orders that a journal's entry ends."""
        for token in _ended_by(entry):
            if self.find(token):
                del self.open[token]


def orders_in(lines: bytes) -> Iterable[Order]:
    for _, message in mirror.parse(lines, mirror.INBOX):
        if isinstance(message, Orders):
            yield from message.orders


def _ended_by(entry: Message | None) -> list[int]:
    if isinstance(entry, Receipt):
        return [entry.token]
    return entry.tokens if isinstance(entry, Returned) else []
