"""Read large files in threads, so that `observe` then finds their digests in the cache."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Final

from jobyard.model.errors import JobyardError, count
from jobyard.model.files import FileState
from jobyard.model.units import format_size
from jobyard.system.fresh import View
from jobyard.system.observe import observe, reading_threads

_FIRST_REPORT: Final = 1.0  # seconds
_REPORT_INTERVAL: Final = 10.0


class _Closed(Exception):
    pass


class HashRequest:
    """The files of one request to a `Hasher`."""

    def __init__(self, ends: list[threading.Event]) -> None:
        self._ends = ends

    def is_over(self, patience: float = 0.0) -> bool:
        while self._ends and self._ends[-1].wait(patience):
            self._ends.pop()
        return not self._ends


class Hasher:
    """Hashes files in the background.

    It has threads only while it has files to read. `wake` is called as each is finished.
    """

    def __init__(
        self,
        report: Callable[[str], None] = lambda _: None,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self._report = report
        self._wake = wake
        self._lock = threading.Lock()
        self._queue: deque[str] = deque()
        self._ends: dict[str, threading.Event] = {}  # of the files that are queued or being read
        self._threads: set[threading.Thread] = set()
        self._files = self._bytes = self._bytes_read = 0  # since it was last idle
        self._next_report = 0.0
        self._is_closed = False

    def start(self, files: Iterable[FileState]) -> HashRequest:
        """Queue files, unless they are queued already."""
        ends = []
        with self._lock:
            if not self._ends:
                self._files = self._bytes = self._bytes_read = 0
                self._next_report = time.monotonic() + _FIRST_REPORT
            for state in files:
                if state.path not in self._ends:
                    self._ends[state.path] = threading.Event()
                    self._queue.append(state.path)
                    self._files, self._bytes = self._files + 1, self._bytes + state.size
                ends.append(self._ends[state.path])
            with contextlib.suppress(RuntimeError):  # a limit on processes leaves fewer
                while len(self._threads) < min(len(self._ends), reading_threads()):
                    (thread := threading.Thread(target=self._read_queue, daemon=True)).start()
                    self._threads.add(thread)
            is_alone = not self._threads
        if is_alone:
            self._read_queue()
        return HashRequest(ends)

    def wait(self, reading: HashRequest) -> None:
        while not reading.is_over(0.2):
            self.report_progress()

    def report_progress(self) -> None:
        """Say how far it has got, if that is due."""
        if self._ends and (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _REPORT_INTERVAL
            share = min(100 * self._bytes_read // max(self._bytes, 1), 99)
            files = count(self._files, "file")
            self._report(f"Hashing {files}: {share}% of {format_size(self._bytes)}.")

    def close(self) -> None:
        """Stop reading. A thread that a file server holds up is left behind."""
        self._is_closed = True
        for thread in list(self._threads):
            thread.join(0.2)

    def _read_queue(self) -> None:
        while path := self._take():
            try:
                with contextlib.suppress(JobyardError, _Closed):  # the caller's own look meets it
                    observe(path, None, View(), on_read=self._count)
            finally:
                with self._lock:
                    self._ends.pop(path).set()
                self._wake()

    def _take(self) -> str:
        with self._lock:
            if self._queue and not self._is_closed:
                return self._queue.popleft()
            self._threads.discard(threading.current_thread())
            return ""

    def _count(self, length: int) -> None:
        if self._is_closed:
            raise _Closed
        with self._lock:
            self._bytes_read += length
