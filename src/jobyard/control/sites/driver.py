"""Make a site's slow calls on a thread, and bring the answers back to the event loop."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Driver:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.pending = 0
        self._wake = wake
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def call(self, function: Callable[[], T], then: Callable[[T | Exception], None]) -> None:
        """`then` runs in `deliver`, with the result or with what was raised."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="site", daemon=True)
            self._thread.start()
        self.pending += 1
        self._calls.put((function, then))

    def deliver(self) -> None:
        while not self._answers.empty():
            then, answer = self._answers.get()
            self.pending -= 1
            then(answer)

    def close(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            function, then = call
            try:
                answer = function()
            except Exception as error:
                answer = error
            self._answers.put((then, answer))
            self._wake()
