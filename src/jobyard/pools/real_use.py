"""Measure what a buffer really holds, and tell the pool."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Final

from jobyard.model.errors import JobyardError
from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.pool_ledger import overrun_words
from jobyard.pools.folder import Folder, root_of
from jobyard.pools.ledger_file import LedgerFile
from jobyard.pools.staging import Staging
from jobyard.pools.terms import under_its_terms
from jobyard.system.files import file_sizes

_LONGEST_LOOK: Final = 0.05  # seconds; a walk of many files goes on at the next look
_REPORT_INTERVAL: Final = 60.0  # for a buffer that is within its size
_WORTH_REPORTING: Final = 0.1  # the share by which the figure must have changed


class BufferWatch:
    """Follows the size of a running job's buffer, for its worker."""

    def __init__(self, staging: Staging) -> None:
        self._size, self._key = staging.entry.size, staging.entry.key
        self._ledger = LedgerFile(root := root_of(staging.pool))
        self._data = Folder(root, self._key).data
        self._pool = staging.pool
        self._walk: Iterator[tuple[int, int]] | None = None
        self._found: dict[int, int] = {}  # by inode
        self._peak = self._reported = 0
        self._next_report = time.monotonic() + _REPORT_INTERVAL

    @classmethod
    def of(cls, order: Order) -> BufferWatch | None:
        staging = Staging.unpack(order.transfers.buffer)
        with contextlib.suppress(JobyardError):  # its path needs a variable that this node lacks
            return cls(staging) if staging.entry.size and not staging.repeats else None
        return None

    def look(self) -> str:
        """Measure for a moment. Returns why the job must end, if it must."""
        now = time.monotonic()
        if self._walk is None:
            self._walk, self._found = file_sizes(self._data), {}
        for inode, size in self._walk:
            self._found[inode] = size
            if time.monotonic() > now + _LONGEST_LOOK:
                break
        else:
            self._walk = None
        used = sum(self._found.values())
        self._peak = max(self._peak, used)
        if self._walk is None or used > self._reported:
            self._report(used, now)
        return overrun_words(used, self._size) if used > self._size and self._ends_jobs() else ""

    def complete(self, outcome: Outcome) -> None:
        """Add the peak to the job's outcome, which an overrun may also spoil."""
        self._walk = None
        must_end = self.look()
        outcome.peak_scratch = self._peak
        if self._peak > self._size and outcome.cause in (Cause.SUCCESS, Cause.EXIT_CODE):
            outcome.cause = Cause.OUT_OF_DISK if must_end else outcome.cause
            outcome.detail = outcome.detail or overrun_words(self._peak, self._size)

    def _ends_jobs(self) -> bool:
        with contextlib.suppress(OSError, JobyardError):
            self._pool = under_its_terms(self._pool, self._ledger.read())
        return self._pool.on_overrun == "end"

    def _report(self, used: int, now: float) -> None:
        is_due = max(used, self._reported) > self._size or now >= self._next_report
        if is_due and abs(used - self._reported) > self._reported * _WORTH_REPORTING:
            with contextlib.suppress(OSError, JobyardError):  # the job may have filled the pool
                self._ledger.note_use(self._key, used)
                self._reported, self._next_report = used, now + _REPORT_INTERVAL
