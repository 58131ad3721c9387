"""Wake a thread that is waiting on sockets."""

from __future__ import annotations

import contextlib
import socket


class SelfPipe:
    def __init__(self) -> None:
        self.reading, self.writing = socket.socketpair()
        self.reading.setblocking(False)
        self.writing.setblocking(False)

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self.writing.send(b"\0")

    def take(self) -> bytes:
        """Return what has been written: zeros, or the numbers of signals."""
        try:
            return self.reading.recv(4096)
        except BlockingIOError:
            return b""
