"""The connections of a pilot that shares no files with its controller."""

from __future__ import annotations

import os
from collections.abc import Callable

from jobyard.channel import mirror
from jobyard.channel.bell import Bell
from jobyard.channel.dialer import Dialer
from jobyard.channel.fetcher import Fetcher
from jobyard.channel.sender import Sender
from jobyard.model.layout import Spool
from jobyard.model.messages import Left
from jobyard.worker.mailbox import frame


class Sandbox:
    """One each for the doorbell, the inbox and the journal, so that none waits for another."""

    def __init__(
        self,
        contact_file: str,
        name: str,
        ring_worker: Callable[[], None],
        wake: Callable[[], None],
    ) -> None:
        self._spool, self._wake = Spool(name), wake
        self._fetcher = Fetcher(self._spool, ring_worker)
        self._sender = Sender(self._spool, self._fetcher, self._progressed)
        owner = f"{os.uname().nodename}:{os.urandom(8).hex()}".replace(" ", "_")
        self.journal = Dialer(contact_file, name, "journal", self._sender.converse, owner)
        self._inbox = Dialer(contact_file, name, "inbox", self._fetcher.converse, owner)
        self._bell = Bell(contact_file, name, self._fetcher.wanted.set, self._bell_changed)
        self.journal.start()

    @property
    def refusal(self) -> str:
        return self.journal.refusal or self._inbox.refusal

    @property
    def has_controller(self) -> bool:
        return self._bell.is_connected or self.journal.wire is not None

    def owes_nothing(self) -> bool:
        owed = mirror.read_lines(self._spool.journal, self._sender.stored)
        # A controller that dismisses its pilots need not stay to see them go.
        is_moot = self._fetcher.was_dismissed and not self._bell.is_connected
        return not owed or (is_moot and owed == frame(Left()))

    def send(self) -> None:
        self._sender.wanted.set()

    def close(self) -> None:
        for dialer in self.journal, self._inbox, self._bell.dialer:
            dialer.stop()

    def _progressed(self) -> None:
        if self._inbox.ident is None:  # only now is it certain that the allocation is ours
            self._inbox.start()
            self._bell.dialer.start()
        self._wake()

    def _bell_changed(self, connected: bool) -> None:
        for dialer in self.journal, self._inbox:
            if connected:
                dialer.hurry()
            else:
                dialer.hang_up()
        self._fetcher.wanted.set()
        self._sender.wanted.set()
        self._wake()
