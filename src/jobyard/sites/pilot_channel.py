"""Open one channel for all sites, when a pilot first needs it. Pilots can do without it."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import TYPE_CHECKING

from jobyard.channel.events import ChannelEvents
from jobyard.model.errors import JobyardError
from jobyard.system.files import Gate

if TYPE_CHECKING:
    from jobyard.channel.server import ChannelServer


class PilotChannel:
    def __init__(
        self, wake: Callable[[], None], notice: Callable[[str], None], site_to_join: str, gate: Gate
    ) -> None:
        self._gate = gate
        self.site_to_join = site_to_join  # for workers that are started by hand
        self._events = ChannelEvents(wake)
        self._notice = notice
        self._server: ChannelServer | None = None
        self._tried = False
        self._with_news: set[str] = set()
        self._dropped: set[str] = set()

    def open(self, listen: str, port: int) -> bool:
        if not self._tried and listen != "off":
            from jobyard.channel.server import ChannelServer  # it imports asyncio

            self._tried = True
            try:
                self._server = ChannelServer(self._events, listen, port, self._gate)
            except (OSError, JobyardError) as error:
                self._notice(f"Cannot listen for pilots ({error}), so they use the shared folder.")
        return self._server is not None

    def take(self, names: Set[str]) -> tuple[set[str], set[str]]:
        """Return which of these allocations have news, and which have lost their connection."""
        self._with_news.update(self._events.take("news"))
        self._dropped.update(self._events.take("dropped"))
        for problem in self._events.take("problems"):
            self._notice(problem)
        with_news = {name for name in self._with_news if name in names}
        dropped = {name for name in self._dropped if name in names}
        self._with_news -= with_news
        self._dropped -= dropped
        return with_news, dropped

    def wake(self, name: str) -> None:
        if self._server:
            self._server.wake(name)

    def is_connected(self, name: str) -> bool:
        return self._server is not None and self._server.is_connected(name)

    def newcomers(self) -> list[str]:
        return self._events.take("newcomers")

    def close(self, *, for_good: bool) -> None:
        if self._server:
            from jobyard.channel import contact

            self._server.close()
            if for_good:
                contact.forget()
