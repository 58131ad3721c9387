"""Hash the large outputs of jobs that have succeeded, while the worker goes on."""

from __future__ import annotations

from collections.abc import Container

from msgspec import structs

from jobyard.model.messages import Receipt
from jobyard.model.order import Order
from jobyard.system.hasher import Hasher, HashRequest
from jobyard.worker import outputs


class OutputHashing:
    def __init__(self) -> None:
        self._hasher = Hasher()
        self._waiting: dict[int, tuple[Order, Receipt, HashRequest]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, order: Order, receipt: Receipt) -> None:
        reading = self._hasher.start(state for state in receipt.outputs or () if state.is_unread)
        self._waiting[order.token] = order, receipt, reading

    def take_finished(self) -> list[Receipt]:
        """The receipts that have their digests now."""
        finished = [token for token, (*_, reading) in self._waiting.items() if reading.is_over()]
        return [_with_digests(*self._waiting.pop(token)[:2]) for token in finished]

    def give_up(self, tokens: Container[int] | None = None) -> list[Receipt]:
        """These receipts, or all, as they are. The controller then does the hashing."""
        chosen = [token for token in self._waiting if tokens is None or token in tokens]
        return [self._waiting.pop(token)[1] for token in chosen]


def _with_digests(order: Order, receipt: Receipt) -> Receipt:
    read = {state.path: state for state in receipt.outputs or () if not state.is_unread}
    made = outputs.collect(order, read)
    if made is None or any(state.is_unread for state in made):
        return receipt
    return structs.replace(receipt, outputs=made, has_unread=False)
