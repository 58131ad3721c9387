"""Pass messages between a worker and a Python process that it keeps from job to job."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
from typing import Any, Final
from weakref import WeakSet

_HEADER: Final = 4  # bytes, which give the message's length
_workers_ends: WeakSet[Link] = WeakSet()


class Link:
    """One end of a connection. Both methods raise `EOFError` once the other end has gone."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self.fileno, self.close = end.fileno, end.close

    @classmethod
    def pair(cls) -> tuple[Link, Link]:
        """Make the worker's end, which no fork inherits, and the other."""
        ours, theirs = map(cls, socket.socketpair())
        _workers_ends.add(ours)
        return ours, theirs

    @classmethod
    def received(cls, descriptor: int) -> Link:
        """Take on the worker's end of a pair that another process has made."""
        os.set_inheritable(descriptor, False)
        _workers_ends.add(ours := cls(socket.socket(fileno=descriptor)))
        return ours

    def send(self, message: object, *descriptors: int) -> None:
        body = pickle.dumps(message)
        data = len(body).to_bytes(_HEADER) + body
        try:
            sent = socket.send_fds(self._socket, [data], descriptors) if descriptors else 0
            if sent < len(data):
                self._socket.sendall(data[sent:])
        except ConnectionError:
            raise EOFError from None

    def receive(self) -> tuple[Any, list[int]]:
        """Wait for a message, and give it with its descriptors."""
        with contextlib.suppress(ConnectionError):
            header, descriptors, _, _ = socket.recv_fds(self._socket, _HEADER, 1)
            size, body = int.from_bytes(header), b""
            while len(body) < size and (part := self._socket.recv(size - len(body))):
                body += part
            if size and len(body) == size:
                return pickle.loads(body), descriptors
        raise EOFError


def _close_workers_ends() -> None:
    """Or a process would not notice that its worker has gone."""
    for link in list(_workers_ends):
        link.close()


os.register_at_fork(after_in_child=_close_workers_ends)
