"""Sleep until a signal, a worker's wake-up or another thread has news."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
from typing import Any, Final

from jobyard.system.process_id import WAKEUP_SIGNAL

_WITHOUT_SIGNALS: Final = 0.02  # seconds between looks, off the main thread


class Wakeups:
    def __init__(self) -> None:
        self.signals: list[int] = []
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        self._previous: dict[int, Any] = {}
        self._lock = threading.Lock()
        self._closed = False

    def listen(self) -> None:
        """From now on Ctrl-C and the like are queued in `signals`."""
        if self._previous or threading.current_thread() is not threading.main_thread():
            return
        self._previous_descriptor = signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            self._previous[number] = signal.signal(number, lambda n, _: self.signals.append(n))
        self._previous[WAKEUP_SIGNAL] = signal.signal(WAKEUP_SIGNAL, lambda *_: None)

    def wake(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            if not self._closed:
                os.write(self._writing, b"\0")

    def wait(self, seconds: float) -> None:
        limit = seconds if self._previous else min(seconds, _WITHOUT_SIGNALS)
        if select.select([self._reading], [], [], limit)[0]:
            os.read(self._reading, 4096)

    def stop_listening(self) -> None:
        if self._previous:
            signal.set_wakeup_fd(self._previous_descriptor)
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, handler or signal.SIG_DFL)

    def close(self) -> None:
        self.stop_listening()
        with self._lock:
            self._closed = True
            os.close(self._reading)
            os.close(self._writing)
