"""What the channel's threads have to tell the controller's."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Final, Literal

Topic = Literal["news", "dropped", "newcomers", "problems"]

_PROBLEMS_AN_HOUR: Final = 20


class Bulletin:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._posted: dict[Topic, dict[str, None]] = {}
        self._told: set[str] = set()
        self._told_at: list[float] = []

    def post(self, topic: Topic, *items: str) -> None:
        with self._lock:
            is_first = topic not in self._posted
            self._posted.setdefault(topic, {}).update(dict.fromkeys(items))
        if is_first:
            self._wake()

    def take(self, topic: Topic) -> list[str]:
        with self._lock:
            return list(self._posted.pop(topic, ()))

    def complain(self, who: str, what: str) -> None:
        """Each `what` is told once, however many it is true of."""
        now = time.monotonic()
        with self._lock:
            self._told_at = [then for then in self._told_at if now - then < 3600]
            if what in self._told or len(self._told_at) >= _PROBLEMS_AN_HOUR:
                return
            self._told.add(what)
            self._told_at.append(now)
        text = f"{who} {what}"[:600]  # some of it may be the other side's words
        self.post("problems", "".join(c if c.isprintable() else "?" for c in text) + ".")
