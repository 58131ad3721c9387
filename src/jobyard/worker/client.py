"""The controller's end of a worker, whether it runs jobs or the steps of buffers."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod

from jobyard.model import messages
from jobyard.model.layout import Spool
from jobyard.system.mailbox import Reader, Writer
from jobyard.system.process_id import ProcessId


class WorkerClient(ABC):
    """Writes a worker's inbox, wakes it, and reads its journal."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.spool = Spool(name)
        self.inbox = Writer(self.spool.inbox)
        self.journal: Reader[messages.Entry] = Reader(self.spool.journal, messages.Entry)

    @property
    @abstractmethod
    def native_id(self) -> str:
        """What its back end calls it, or nothing before it is submitted."""

    def send(self) -> None:
        """Deliver what has been added to the inbox. After an `OSError` it may be repeated."""
        size = self.inbox.size
        if not size:
            os.makedirs(self.spool.folder, exist_ok=True)
        self.inbox.flush()
        if self.inbox.size != size:
            self.wake()

    def wake(self) -> None:
        """Have it read its inbox now, if it is a process on this machine."""
        if process := ProcessId.parse(self.native_id):
            process.wake()

    def sent(self) -> Reader[messages.Instruction]:
        """A reader of all that it has been sent, by earlier controllers too."""
        return Reader(self.spool.inbox, messages.Instruction)
