"""Pack what one-job allocations leave into three files a run, so that their folders can go."""

from __future__ import annotations

import contextlib
import os
import time

from msgspec import structs

from jobyard.model import messages
from jobyard.model.job import LOCAL
from jobyard.model.messages import LogSpan, Receipt
from jobyard.model.outcome import Outcome
from jobyard.model.records import AllocationRecord, Attempt
from jobyard.sites.allocations import Allocation, Allocations
from jobyard.store import logs
from jobyard.store.store import Store
from jobyard.system.mailbox import Writer


class Archive:
    """The run's record in the form of an allocation that has ended, to rebuild the store from."""

    def __init__(self, allocations: Allocations, store: Store) -> None:
        self._allocations = allocations
        self._store = store
        self._has_news = False
        self._own: Allocation | None = None
        self._journal = Writer("")

    def add(self, attempt: Attempt, receipt: Receipt, ran: Outcome | None) -> None:
        """Copy an attempt's order, receipt and log. Repeating that does no harm."""
        own, self._has_news = self._own or self._open(), True
        with contextlib.suppress(OSError):
            with open(own.spool.log, "ab") as log:
                offset = log.tell()
                length = sum(map(log.write, logs.read_log(attempt)))
            shared = os.path.join("..", own.spool.token, os.path.basename(own.spool.log))
            attempt.log = LogSpan(shared, offset, length)
        own.inbox.add(messages.Orders([attempt.order]))
        if attempt.started:
            started = messages.Started(receipt.token, attempt.started)
            self._journal.add(messages.Joined(attempt.node or ""), started)
        if ran:
            self._journal.add(messages.Ran(receipt.token, ran))
        self._journal.add(structs.replace(receipt, log=attempt.log))

    def flush(self) -> None:
        """Write what has been added. This comes before the commit that lets the folders go."""
        if self._own and self._has_news:
            self._store.check_lease()
            os.makedirs(self._own.spool.folder, exist_ok=True)
            self._journal.flush()  # first, or an order without its receipt would seem to be out
            self._own.inbox.flush()
        self._has_news = False

    def _open(self) -> Allocation:
        record = AllocationRecord(self._allocations.new_token(), 0, LOCAL, time.time(), closed=True)
        self._store.save_allocation(record)
        own = self._own = Allocation(record)
        self._journal = Writer(own.spool.journal)
        own.inbox.add(messages.WorkerSettings())
        with contextlib.suppress(OSError):
            os.makedirs(own.spool.folder, exist_ok=True)
        return own
