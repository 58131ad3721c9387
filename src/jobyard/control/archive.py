"""Pack what one-job allocations leave into three files a run, so that their folders can go."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from jobyard.control.link import Link
from jobyard.control.queries import logs
from jobyard.model import messages
from jobyard.model.messages import LogSpan, Receipt
from jobyard.model.outcome import Outcome
from jobyard.model.records import Allocation, Attempt
from jobyard.worker.mailbox import Writer


class Archive:
    """It has the form of an allocation that has ended, so the store can be rebuilt from it."""

    def __init__(
        self, new_allocation: Callable[[], Allocation], check_lease: Callable[[], None]
    ) -> None:
        self._new_allocation = new_allocation
        self._check_lease = check_lease
        self._has_news = False
        self._link: Link | None = None
        self._journal = Writer("")

    def add(self, attempt: Attempt, receipt: Receipt, ran: Outcome | None) -> None:
        """Comes before the commit. Repeating it does no harm."""
        link, self._has_news = self._link or self._open(), True
        with contextlib.suppress(OSError), open(link.spool.log, "ab") as log:
            offset = log.tell()
            length = sum(map(log.write, logs.read_log(attempt)))
            log.flush()
            shared = os.path.join("..", link.spool.token, os.path.basename(link.spool.log))
            attempt.log = LogSpan(shared, offset, length)
        link.inbox.add(messages.Orders([attempt.order]))
        if attempt.started:
            started = messages.Started(receipt.token, attempt.started)
            self._journal.add(messages.Joined(attempt.node or ""), started)
        if ran:
            self._journal.add(messages.Ran(receipt.token, ran))
        self._journal.add(Receipt(receipt.token, receipt.outcome, receipt.outputs, attempt.log))

    def flush(self) -> None:
        """Before the commit that lets their folders go."""
        if self._link and self._has_news:
            self._check_lease()
            os.makedirs(self._link.spool.folder, exist_ok=True)
            self._journal.flush()  # first, or an order without its receipt would seem to be out
            self._link.inbox.flush()
        self._has_news = False

    def _open(self) -> Link:
        link = self._link = Link(self._new_allocation())
        self._journal = Writer(link.spool.journal)
        link.inbox.add(messages.Terms())
        with contextlib.suppress(OSError):
            os.makedirs(link.spool.folder, exist_ok=True)
        return link
