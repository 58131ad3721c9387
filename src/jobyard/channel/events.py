"""Collect what the channel's threads report, until the controller's thread takes it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Final, Literal

Topic = Literal[
    "news",  # allocations whose journal has grown, or that have connected
    "dropped",  # those that have lost their connection; some may be back
    "newcomers",  # sandboxed pilots that have joined under a name that has no inbox yet
    "problems",  # sentences for the user
]

_PROBLEMS_AN_HOUR: Final = 20


class ChannelEvents:
    """Holds items by topic, and calls `wake`, from any thread, at the first of each."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._posted: dict[Topic, dict[str, None]] = {}
        self._told: set[str] = set()
        self._told_at: list[float] = []

    def post(self, topic: Topic, item: str) -> None:
        with self._lock:
            is_first = topic not in self._posted
            self._posted.setdefault(topic, {})[item] = None
        if is_first:
            self._wake()

    def take(self, topic: Topic) -> list[str]:
        with self._lock:
            return list(self._posted.pop(topic, ()))

    def report_problem(self, who: str, what: str) -> None:
        """Post a problem for the user. Each `what` is told once, however many pilots have it."""
        now = time.monotonic()
        with self._lock:
            self._told_at = [then for then in self._told_at if now - then < 3600]
            if what in self._told or len(self._told_at) >= _PROBLEMS_AN_HOUR:
                return
            self._told.add(what)
            self._told_at.append(now)
        text = f"{who} {what}"[:600]  # some of it may be the other side's words
        self.post("problems", "".join(c if c.isprintable() else "?" for c in text) + ".")
