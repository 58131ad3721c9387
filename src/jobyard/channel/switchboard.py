"""The controller's end of the channel."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Final

from jobyard.channel import contact
from jobyard.channel.bulletin import Bulletin
from jobyard.channel.exchange import Exchange
from jobyard.channel.listener import listen_on
from jobyard.channel.secret import make_secret, tls_context
from jobyard.model.errors import JobyardError

_FLUSH: Final = 2.0  # seconds


class Switchboard:
    """Raises `OSError` or `JobyardError` if it cannot listen. `wake` must be thread-safe."""

    def __init__(self, wake: Callable[[], None], listen: str = "", port: int = 0) -> None:
        if not 0 <= port <= 0xFFFF:
            raise JobyardError(f"{port} is not a port", "Give a number up to 65535.")
        try:
            earlier = contact.read()
            secret, ports = earlier.secret, [earlier.port & 0xFFFF, 0]
            context = tls_context(secret, server=True)
        except JobyardError:
            secret, ports = make_secret(), [0]
            context = tls_context(secret, server=True)
        server, addresses = listen_on(listen, [port] if port else ports)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(server.close)
            contact.write(contact.Contact(addresses, server.getsockname()[1], secret))
            self._bulletin = Bulletin(wake)
            self._exchange = Exchange(server, context, self._bulletin)
            self._thread = threading.Thread(target=self._exchange.run, name="channel", daemon=True)
            self._thread.start()
            on_failure.pop_all()

    def ring(self, name: str) -> None:
        """That allocation's inbox has grown."""
        exchange = self._exchange
        if name in exchange.bells:  # any other looks at its inbox when it connects
            exchange.to_ring.append(name)
            if not exchange.is_nudged:
                exchange.is_nudged = True
                exchange.nudge.give()

    def is_connected(self, name: str) -> bool:
        return name in self._exchange.bells

    def news(self) -> set[str]:
        """The allocations whose journal has grown, or that have connected, since the last call."""
        return set(self._bulletin.take("news"))

    def dropped(self) -> set[str]:
        """Those that have lost their connection since the last call. Some may be back."""
        return set(self._bulletin.take("dropped"))

    def newcomers(self) -> list[str]:
        """Sandboxed pilots that have joined under a name that has no inbox yet."""
        return self._bulletin.take("newcomers")

    def problems(self) -> list[str]:
        return self._bulletin.take("problems")

    def close(self) -> None:
        """Pilots get a moment to hear what they were last told. The contact file stays."""
        exchange, deadline = self._exchange, time.monotonic() + _FLUSH
        while (exchange.to_ring or exchange.depot.is_behind()) and time.monotonic() < deadline:
            time.sleep(0.01)
        exchange.stopping = True
        exchange.nudge.give()
        self._thread.join(_FLUSH)
        exchange.depot.close(time.monotonic() + _FLUSH)
        if not self._thread.is_alive():
            exchange.nudge.close()
