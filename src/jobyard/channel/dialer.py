"""One connection from a pilot to its controller, made again whenever it is lost."""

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
from jobyard.channel.protocol import VERSION, Breach, Hello, Lost, Role, Welcome
from jobyard.channel.secret import tls_context
from jobyard.channel.wire import LARGE_FRAME, Wire, tune
from jobyard.model.errors import JobyardError

_CONNECT: Final = 5.0  # seconds
_GREETING: Final = 60.0
_FIRST_PAUSE: Final = 0.1
_LONGEST_PAUSE: Final = 5.0


@lru_cache(maxsize=1)
def _context(secret: str) -> ssl.SSLContext:
    return tls_context(secret, server=False)


def dial(contact_file: str, hello: Hello) -> tuple[Wire, Welcome]:
    """Raises `JobyardError`, `Lost` or `Breach`."""
    found, failures = contact.read(contact_file), []
    for address in found.addresses:
        try:
            with socket.create_connection((address, found.port), _CONNECT) as connection:
                tune(connection)
                connection.settimeout(_GREETING)
                wire = Wire(_context(found.secret).wrap_socket(connection))
        except ssl.SSLCertVerificationError:
            failures.append(f"what listens on {address} port {found.port} has another secret")
        except OSError as error:
            failures.append(f"{address} port {found.port}: {error.strerror or error}")
        else:
            try:
                wire.send(hello)
                return wire, wire.expect(Welcome)
            except BaseException:
                wire.socket.close()
                raise
    raise Lost("; ".join(failures))


class Dialer(threading.Thread):
    def __init__(
        self,
        contact_file: str,
        name: str,
        role: Role,
        converse: Callable[[Wire, Welcome], None],
        owner: str = "",
    ) -> None:
        super().__init__(name=role, daemon=True)
        self.wire: Wire | None = None
        self.failure = "no answer"  # of the last try
        self.refusal = ""  # set once it is of no use to try again
        self._contact_file, self._converse = contact_file, converse
        self._hello = Hello(VERSION, name, role, owner)
        self._hurry = threading.Event()
        self._stopping = False

    @property
    def has_connected(self) -> bool:
        return self._hello.rejoining

    def hurry(self) -> None:
        self._hurry.set()

    def hang_up(self) -> None:
        if wire := self.wire:
            wire.hang_up()

    def stop(self) -> None:
        self._stopping = True
        self.hang_up()
        self.hurry()

    def run(self) -> None:
        pause = _FIRST_PAUSE
        while not self._stopping:
            self._hurry.clear()
            try:
                wire, welcome = dial(self._contact_file, self._hello)
                self._hello.rejoining, self._hello.trouble = True, ""
                began = time.monotonic()
                try:
                    self._hold(wire, welcome)
                finally:
                    if time.monotonic() - began > _LONGEST_PAUSE:
                        pause = _FIRST_PAUSE
            except Breach as error:
                self.failure = self.refusal = str(error)
                if self._hello.role != "bell":
                    return
            except (Lost, JobyardError) as error:
                self.failure = str(error)
            except Exception as error:
                self.failure = self._hello.trouble = ascii(str(error))[1:-1][:500]
            # At random, so that a thousand pilots do not all call at once.
            self._hurry.wait(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _hold(self, wire: Wire, welcome: Welcome) -> None:
        with wire.socket:
            wire.limit = LARGE_FRAME
            wire.socket.settimeout(None)  # the doorbell tells when the controller has gone
            self.wire = wire
            try:
                if not self._stopping:
                    self._converse(wire, welcome)
            finally:
                self.wire = None
