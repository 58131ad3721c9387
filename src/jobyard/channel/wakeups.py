"""The pilot's connection for wake-ups: each side tells the other that a file has grown."""

from __future__ import annotations

import selectors
import time
from collections.abc import Callable

from jobyard.channel import protocol
from jobyard.channel.client import ChannelClient
from jobyard.channel.connection import SocketConnection
from jobyard.channel.protocol import ConnectionLost, Ping, Wakeup, Welcome
from jobyard.channel.self_pipe import SelfPipe


class WakeupClient:
    def __init__(
        self,
        contact_file: str,
        name: str,
        on_wakeup: Callable[[], None],
        on_change: Callable[[bool], None],
    ) -> None:
        self.client = ChannelClient(contact_file, name, "bell", self._serve)
        self._on_wakeup, self._on_change = on_wakeup, on_change
        self._self_pipe = SelfPipe()
        self._asked = self._sent = 0  # counts of wake-ups for the controller

    @property
    def is_connected(self) -> bool:
        return self.client.connection is not None

    @property
    def is_behind(self) -> bool:
        return self.is_connected and self._sent != self._asked

    def wake_controller(self) -> None:
        self._asked += 1
        self._self_pipe.wake()

    def _serve(self, connection: SocketConnection, _: Welcome) -> None:
        connection.socket.settimeout(protocol.SILENCE)
        self._on_change(True)
        try:
            self._on_wakeup()  # for whatever was written while there was no connection
            with selectors.DefaultSelector() as selector:
                selector.register(connection.socket, selectors.EVENT_READ)
                selector.register(self._self_pipe.reading, selectors.EVENT_READ)
                self._listen(connection, selector)
        finally:
            self._on_change(False)

    def _listen(self, connection: SocketConnection, selector: selectors.BaseSelector) -> None:
        heard = pinged = time.monotonic()
        while True:
            self._self_pipe.take()
            if (asked := self._asked) != self._sent:
                connection.send(Wakeup())
                self._sent = asked
            now = time.monotonic()
            if now - heard > protocol.SILENCE:
                raise ConnectionLost("the controller has fallen silent")
            if now - pinged >= protocol.PING_INTERVAL:
                pinged = now
                connection.send(Ping())
            if _wait_for_frame(connection, selector, pinged + protocol.PING_INTERVAL - now):
                if type(connection.receive()) is Wakeup:
                    self._on_wakeup()
                heard = time.monotonic()


def _wait_for_frame(
    connection: SocketConnection, selector: selectors.BaseSelector, seconds: float
) -> bool:
    if connection.socket.pending():  # decrypted already, so the selector would not see it
        return True
    return any(key.fileobj is connection.socket for key, _ in selector.select(seconds))
