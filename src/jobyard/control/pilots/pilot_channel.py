"""The controller's one switchboard, opened when a pilot first needs it. Pilots can do without."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import TYPE_CHECKING

from jobyard.model.errors import JobyardError

if TYPE_CHECKING:
    from jobyard.channel.switchboard import Switchboard


class PilotChannel:
    def __init__(self, wake: Callable[[], None], notice: Callable[[str], None], door: str) -> None:
        self.door = door  # the site that workers join when they are started by hand
        self._wake = wake
        self._notice = notice
        self._board: Switchboard | None = None
        self._tried = False
        self._rung: set[str] = set()
        self._dropped: set[str] = set()

    def open(self, listen: str, port: int) -> bool:
        if not self._tried and listen != "off":
            from jobyard.channel.switchboard import Switchboard

            self._tried = True
            try:
                self._board = Switchboard(self._wake, listen, port)
            except (OSError, JobyardError) as error:
                self._notice(f"Cannot listen for pilots ({error}), so they use the shared folder.")
        return self._board is not None

    def take(self, names: Set[str]) -> tuple[set[str], set[str]]:
        """Which of these have news, and which have lost their connection."""
        if self._board:
            self._rung |= self._board.news()
            self._dropped |= self._board.dropped()
            for problem in self._board.problems():
                self._notice(problem)
        rung = {name for name in self._rung if name in names}
        dropped = {name for name in self._dropped if name in names}
        self._rung -= rung
        self._dropped -= dropped
        return rung, dropped

    def ring(self, name: str) -> None:
        if self._board:
            self._board.ring(name)

    def is_connected(self, name: str) -> bool:
        return self._board is not None and self._board.is_connected(name)

    def newcomers(self) -> list[str]:
        return self._board.newcomers() if self._board else []

    def close(self, *, for_good: bool) -> None:
        if self._board:
            from jobyard.channel import contact

            self._board.close()
            if for_good:
                contact.forget()
