"""The pilot's end of the doorbell."""

from __future__ import annotations

import selectors
import time
from collections.abc import Callable

from jobyard.channel import protocol
from jobyard.channel.dialer import Dialer
from jobyard.channel.nudge import Nudge
from jobyard.channel.protocol import Lost, Ping, Ring, Welcome
from jobyard.channel.wire import Wire


class Bell:
    def __init__(
        self,
        contact_file: str,
        name: str,
        on_ring: Callable[[], None],
        on_change: Callable[[bool], None],
    ) -> None:
        self.dialer = Dialer(contact_file, name, "bell", self._converse)
        self._on_ring, self._on_change = on_ring, on_change
        self._nudge = Nudge()
        self._asked = self._rung = 0

    @property
    def is_connected(self) -> bool:
        return self.dialer.wire is not None

    @property
    def is_behind(self) -> bool:
        return self.is_connected and self._rung != self._asked

    def ring(self) -> None:
        self._asked += 1
        self._nudge.give()

    def _converse(self, wire: Wire, _: Welcome) -> None:
        wire.socket.setblocking(False)
        self._on_change(True)
        try:
            self._on_ring()  # for whatever was written while no one could ring
            with selectors.DefaultSelector() as selector:
                selector.register(wire.socket, selectors.EVENT_READ)
                selector.register(self._nudge.reading, selectors.EVENT_READ)
                self._listen(wire, selector)
        finally:
            self._on_change(False)

    def _listen(self, wire: Wire, selector: selectors.BaseSelector) -> None:
        heard = pinged = time.monotonic()
        while True:
            self._nudge.take()
            if (asked := self._asked) != self._rung:
                wire.send(Ring())
                self._rung = asked
            wire.fill()
            now = time.monotonic()
            while (frame := wire.take()) is not None:
                heard = now
                if type(frame) is Ring:
                    self._on_ring()
            if now - heard > protocol.SILENCE:
                raise Lost("the controller has fallen silent")
            if now - pinged >= protocol.PING_INTERVAL:
                pinged = now
                wire.send(Ping())
            selector.select(pinged + protocol.PING_INTERVAL - now)
