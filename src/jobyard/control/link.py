"""The controller's end of one allocation's inbox and journal."""

from __future__ import annotations

import os

from jobyard.model import messages
from jobyard.model.layout import Spool
from jobyard.model.records import Allocation
from jobyard.worker.identity import ProcessId
from jobyard.worker.mailbox import Reader, Writer


class Link:
    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation
        self.spool = Spool(allocation.name)
        self.inbox = Writer(self.spool.inbox)
        self.journal: Reader[messages.Entry] = Reader(self.spool.journal, messages.Entry)
        self.tokens: set[int] = set()  # of its attempts that are not settled
        self.node = ""
        self.over = False  # no process of it is left, and none will start
        self.offer: messages.Offer | None = None  # from a pilot that has joined
        self.is_suspect = False  # something suggests that it has ended, so it is worth asking
        self.has_run = False  # by the system's word
        self.awaits_verdict = False  # it has a receipt that only the system can interpret
        self.is_ours = False  # this controller made it, or feeds it

    @property
    def is_waiting(self) -> bool:
        """In its system's queue, as far as is known."""
        has_begun = self.node or self.has_run or self.over
        return bool(self.allocation.native_id) and not (has_begun or self.allocation.doomed)

    def send(self) -> None:
        """Deliver what has been added to the inbox. Raises `OSError`, and may then be repeated."""
        size = self.inbox.size
        if not size:
            os.makedirs(self.spool.folder, exist_ok=True)
        self.inbox.flush()
        if self.inbox.size != size and (worker := ProcessId.parse(self.allocation.native_id)):
            worker.ring()
