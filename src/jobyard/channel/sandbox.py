"""The connections of a pilot that shares no files with its controller."""

from __future__ import annotations

import os
from collections.abc import Callable

from jobyard.channel import mirror
from jobyard.channel.client import ChannelClient
from jobyard.channel.inbox_receiver import InboxReceiver
from jobyard.channel.journal_sender import JournalSender
from jobyard.channel.wakeups import WakeupClient
from jobyard.model.layout import Spool
from jobyard.model.messages import Left
from jobyard.system.mailbox import frame


class SandboxClient:
    """Holds a connection each for wake-ups, the inbox and the journal, so none delays another."""

    def __init__(
        self,
        contact_file: str,
        name: str,
        wake_worker: Callable[[], None],
        wake: Callable[[], None],
    ) -> None:
        self._spool, self._wake = Spool(name), wake
        self._receiver = InboxReceiver(self._spool, wake_worker)
        self._sender = JournalSender(self._spool, self._receiver, self._on_progress)
        owner = f"{os.uname().nodename}:{os.urandom(8).hex()}".replace(" ", "_")
        self.journal = ChannelClient(contact_file, name, "journal", self._sender.serve, owner)
        self._inbox = ChannelClient(contact_file, name, "inbox", self._receiver.serve, owner)
        self._wakeups = WakeupClient(
            contact_file, name, self._receiver.wanted.set, self._on_connection_change
        )
        self.journal.start()

    @property
    def refusal(self) -> str:
        return self.journal.refusal or self._inbox.refusal

    @property
    def has_controller(self) -> bool:
        return self._wakeups.is_connected or self.journal.connection is not None

    def owes_nothing(self) -> bool:
        owed = mirror.read_lines(self._spool.journal, self._sender.stored)
        # A controller that dismisses its pilots need not stay to see them go.
        is_unwanted = self._receiver.was_dismissed and not self._wakeups.is_connected
        return not owed or (is_unwanted and owed == frame(Left()))

    def send(self) -> None:
        self._sender.wanted.set()

    def close(self) -> None:
        for client in self.journal, self._inbox, self._wakeups.client:
            client.stop()

    def _on_progress(self) -> None:
        if self._inbox.ident is None:  # only now is it certain that the allocation is ours
            self._inbox.start()
            self._wakeups.client.start()
        self._wake()

    def _on_connection_change(self, connected: bool) -> None:
        for client in self.journal, self._inbox:
            if connected:
                client.retry_now()
            else:
                client.disconnect()
        self._receiver.wanted.set()
        self._sender.wanted.set()
        self._wake()
