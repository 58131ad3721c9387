"""Connect a pilot to its controller, and reconnect whenever the connection is lost."""

from __future__ import annotations

import random
import socket
import ssl
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Final

from jobyard.channel import contact
from jobyard.channel.connection import SocketConnection, set_tcp_options
from jobyard.channel.protocol import VERSION, ConnectionLost, Hello, ProtocolError, Role, Welcome
from jobyard.channel.secret import tls_context
from jobyard.model.errors import JobyardError

_CONNECT: Final = 5.0  # seconds
_GREETING: Final = 60.0
_FIRST_PAUSE: Final = 0.1
_LONGEST_PAUSE: Final = 5.0


@lru_cache(maxsize=1)
def _context(secret: str) -> ssl.SSLContext:
    return tls_context(secret, server=False)


def connect(contact_file: str, hello: Hello) -> tuple[SocketConnection, Welcome]:
    """Connect and say hello. Raises `JobyardError`, `ConnectionLost` or `ProtocolError`."""
    found, failures = contact.read(contact_file), []
    for address in found.addresses:
        try:
            with socket.create_connection((address, found.port), _CONNECT) as plain:
                set_tcp_options(plain)
                plain.settimeout(_GREETING)
                connection = SocketConnection(_context(found.secret).wrap_socket(plain))
        except ssl.SSLCertVerificationError:
            failures.append(f"what listens on {address} port {found.port} has another secret")
        except OSError as error:
            failures.append(f"{address} port {found.port}: {error.strerror or error}")
        else:
            try:
                connection.send(hello)
                return connection, connection.expect(Welcome)
            except BaseException:
                connection.socket.close()
                raise
    raise ConnectionLost("; ".join(failures))


class ChannelClient(threading.Thread):
    """Keeps one connection open, and calls `serve` with it each time that it is made."""

    def __init__(
        self,
        contact_file: str,
        name: str,
        role: Role,
        serve: Callable[[SocketConnection, Welcome], None],
        owner: str = "",
    ) -> None:
        super().__init__(name=role, daemon=True)
        self.connection: SocketConnection | None = None
        self.failure = "no answer"  # of the last try
        self.refusal = ""  # set once it is of no use to try again
        self._contact_file, self._serve = contact_file, serve
        self._hello = Hello(VERSION, name, role, owner)
        self._retry = threading.Event()
        self._stopping = False

    @property
    def has_connected(self) -> bool:
        return self._hello.rejoining

    def retry_now(self) -> None:
        self._retry.set()

    def disconnect(self) -> None:
        if connection := self.connection:
            connection.disconnect()

    def stop(self) -> None:
        self._stopping = True
        self.disconnect()
        self.retry_now()

    def run(self) -> None:
        pause = _FIRST_PAUSE
        while not self._stopping:
            self._retry.clear()
            try:
                connection, welcome = connect(self._contact_file, self._hello)
                self._hello.rejoining, self._hello.trouble = True, ""
                began = time.monotonic()
                try:
                    self._use(connection, welcome)
                finally:
                    if time.monotonic() - began > _LONGEST_PAUSE:
                        pause = _FIRST_PAUSE
            except ProtocolError as error:
                self.failure = self.refusal = str(error)
                if self._hello.role != "bell":
                    return
            except (ConnectionLost, JobyardError) as error:
                self.failure = str(error)
            except Exception as error:
                self.failure = self._hello.trouble = ascii(str(error))[1:-1][:500]
            # At random, so that a thousand pilots do not all call at once.
            self._retry.wait(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _use(self, connection: SocketConnection, welcome: Welcome) -> None:
        with connection.socket:
            connection.socket.settimeout(None)  # the wake-up client tells when it has gone
            self.connection = connection
            try:
                if not self._stopping:
                    self._serve(connection, welcome)
            finally:
                self.connection = None
