"""Batch what goes to pilots' inboxes, and say whose journals are worth reading."""

from __future__ import annotations

import time
from collections.abc import Set
from typing import Final

from jobyard.model import messages
from jobyard.model.order import Order
from jobyard.sites.allocations import Allocation
from jobyard.sites.pilot_channel import PilotChannel

_LOOK: Final = 0.15  # seconds between looks at the journal of a pilot that is not connected
_SLOW_LOOK: Final = 1.0  # and of one that is, for news that is not urgent


class PilotMailboxes:
    def __init__(self, channel: PilotChannel, lease: int) -> None:
        self._lease = lease
        self._channel = channel
        self._orders: dict[Allocation, list[Order]] = {}
        self._unsent: set[Allocation] = set()
        self._next_look = self._next_slow_look = 0.0

    def add_orders(self, allocation: Allocation, orders: list[Order]) -> None:
        self._orders.setdefault(allocation, []).extend(orders)

    def tell(self, allocation: Allocation, message: messages.Message) -> None:
        self._pack_orders(allocation)  # the message may be about one of them
        allocation.inbox.add(message)
        self._unsent.add(allocation)

    def send(self) -> None:
        """Write the inboxes, and wake their pilots. After an `OSError` it may be repeated."""
        for allocation in list(self._orders):
            self._pack_orders(allocation)
        for allocation in list(self._unsent):
            allocation.send()
            self._unsent.remove(allocation)
            self._channel.wake(allocation.name)

    def forget(self, allocation: Allocation) -> None:
        self._orders.pop(allocation, None)
        self._unsent.discard(allocation)

    @property
    def is_time_to_look(self) -> bool:
        return time.monotonic() >= self._next_look

    def look(self, names: Set[str]) -> set[str]:
        """Choose the journals to read without a wake-up. The more there are, the less often."""
        now = time.monotonic()
        if now >= self._next_slow_look:
            self._next_slow_look = now + max(_SLOW_LOOK, len(names) / 200)
            due = set(names)
        else:
            due = {name for name in names if not self._channel.is_connected(name)}
        self._next_look = now + max(_LOOK, len(due) / 2000)
        return due

    def _pack_orders(self, allocation: Allocation) -> None:
        if orders := self._orders.pop(allocation, None):
            allocation.inbox.add(
                messages.Orders(orders, allocation.journal.offset, lease=self._lease)
            )
            self._unsent.add(allocation)
