"""The queue and the thread of one channel."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable

from jobyard.model.errors import count
from jobyard.model.event import Notice
from jobyard.notify.channel import Channel, DeliveryError
from jobyard.notify.message import is_trouble
from jobyard.notify.text import one_line

_FIRST_BACKOFF = 0.25
_LONGEST_BACKOFF = 600.0
_TRIES_WHEN_CLOSING = 3  # enough for a hiccup; a dead server need not use up the whole timeout
_MOST_WARNINGS = 3


class DeliveryQueue:
    """Sends what has gathered as one batch, in order, and repeats a batch until it is taken."""

    def __init__(
        self,
        channel: Channel,
        report: Callable[[Iterable[int]], None],
        warn: Callable[[str], None],
    ) -> None:
        self._channel = channel
        self._report = report
        self._warn = warn
        self._warned: set[str] = set()
        self._changed = threading.Condition()  # guards all below; never held during a send
        self._batch: list[Notice] = []  # unchanged by a retry, so that its Message-ID is too
        self._queue: list[Notice] = []
        self._troubled_run: int | None = None
        self._urgent = False
        self._due = 0.0
        self._failures = 0
        self._closing = False
        self._abandoned = False
        # A daemon, so that a server that hangs cannot keep the process alive.
        self._thread = threading.Thread(target=self._run, name=channel.name, daemon=True)
        self._thread.start()

    def post(self, notices: list[Notice]) -> None:
        with self._changed:
            self._queue += notices
            for notice in notices:
                if notice.event.run != self._troubled_run and is_trouble(notice.event):
                    self._troubled_run = notice.event.run
                    self._urgent = True
            self._changed.notify()

    def start_closing(self) -> None:
        with self._changed:
            self._closing = True
            self._failures = 0
            self._changed.notify()

    def finish_closing(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        with self._changed:
            self._abandoned = True
            self._changed.notify()
            if left := len(self._batch) + len(self._queue):
                self._warn(f"{self._channel.name}: {count(left, 'notice')} kept for the next run")

    def _run(self) -> None:
        while batch := self._await_batch():
            try:
                self._channel.send([notice.event for notice in batch])
            except (DeliveryError, OSError) as error:
                self._failed(str(error))
            except Exception as error:
                self._failed(f"unexpected {type(error).__name__}")  # its text may hold a secret
            else:
                self._succeeded()

    def _await_batch(self) -> list[Notice]:
        """Wait for the next batch that is due. Empty once the queue has closed."""
        with self._changed:
            while not self._is_finished():
                hurried = (self._closing or self._urgent) and not self._failures
                delay = 0.0 if hurried else self._due - time.monotonic()
                if not (self._batch or self._queue):
                    self._changed.wait()
                elif delay > 0:
                    self._changed.wait(delay)
                else:
                    if not self._batch:
                        self._batch, self._queue, self._urgent = self._queue, [], False
                    return self._batch
            return []

    def _is_finished(self) -> bool:
        idle = not (self._batch or self._queue)
        spent = self._failures >= _TRIES_WHEN_CLOSING
        return self._abandoned or (self._closing and (idle or spent))

    def _succeeded(self) -> None:
        with self._changed:
            self._report([notice.number for notice in self._batch])
            self._batch = []
            self._failures = 0
            self._due = time.monotonic() + self._channel.interval

    def _failed(self, why: str) -> None:
        with self._changed:
            backoff = min(_FIRST_BACKOFF * 2 ** min(self._failures, 20), _LONGEST_BACKOFF)
            self._failures += 1
            self._due = time.monotonic() + backoff
        if why not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(why)
            self._warn(f"{self._channel.name}: cannot deliver, will retry: {one_line(why, 300)}")
