"""Batch what goes to pilots' inboxes, and say whose journals are worth reading."""

from __future__ import annotations

import time
from collections.abc import Set
from typing import Final

from jobyard.control.link import Link
from jobyard.control.pilots.pilot_channel import PilotChannel
from jobyard.model import messages
from jobyard.model.messages import Order

_LOOK: Final = 0.15  # seconds between looks at the journal of a pilot that cannot ring
_SLOW_LOOK: Final = 1.0  # and of one that can, for news that is not urgent


class PilotPost:
    def __init__(self, channel: PilotChannel, lease: int) -> None:
        self._lease = lease
        self._channel = channel
        self._orders: dict[Link, list[Order]] = {}
        self._unsent: set[Link] = set()
        self._next_look = self._next_slow_look = 0.0

    def order(self, link: Link, order: Order) -> None:
        self._orders.setdefault(link, []).append(order)

    def tell(self, link: Link, message: messages.Message) -> None:
        self._pack_orders(link)  # the message may be about one of them
        link.inbox.add(message)
        self._unsent.add(link)

    def send(self) -> None:
        """Raises `OSError`, and may then be repeated."""
        for link in list(self._orders):
            self._pack_orders(link)
        for link in list(self._unsent):
            link.send()
            self._unsent.remove(link)
            self._channel.ring(link.allocation.name)

    def forget(self, link: Link) -> None:
        self._orders.pop(link, None)
        self._unsent.discard(link)

    @property
    def is_time_to_look(self) -> bool:
        return time.monotonic() >= self._next_look

    def look(self, names: Set[str]) -> set[str]:
        """Those to read though they have not rung. The more there are, the less often."""
        now = time.monotonic()
        if now >= self._next_slow_look:
            self._next_slow_look = now + max(_SLOW_LOOK, len(names) / 200)
            due = set(names)
        else:
            due = {name for name in names if not self._channel.is_connected(name)}
        self._next_look = now + max(_LOOK, len(due) / 2000)
        return due

    def _pack_orders(self, link: Link) -> None:
        if orders := self._orders.pop(link, None):
            link.inbox.add(messages.Orders(orders, link.journal.offset, lease=self._lease))
            self._unsent.add(link)
