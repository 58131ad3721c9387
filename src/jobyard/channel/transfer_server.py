"""Admit sandboxed pilots, and serve their inboxes and journals. All of it may block on files."""

from __future__ import annotations

import contextlib
import os

from jobyard.channel.connection import FrameConnection
from jobyard.channel.events import ChannelEvents
from jobyard.channel.inbox_sender import InboxSender
from jobyard.channel.journal_receiver import NOT_THE_OWNER, JournalReceiver
from jobyard.channel.protocol import Hello, ProtocolError
from jobyard.model.layout import Spool
from jobyard.system import claim
from jobyard.system.files import Gate


class TransferServer:
    def __init__(self, events: ChannelEvents, gate: Gate) -> None:
        self._events, self._gate = events, gate
        self._senders: set[InboxSender] = set()
        self._announced: set[str] = set()

    def admit(self, hello: Hello) -> None:
        """Claim the allocation for this pilot. That keeps out a duplicate, and a fenced one."""
        spool = Spool(hello.name)
        if not hello.rejoining:
            os.makedirs(spool.folder, exist_ok=True)
            claim.claim(spool, _owner(hello))
        if claim.owner(spool) != _owner(hello):
            raise ProtocolError(NOT_THE_OWNER)
        # Also after a restart, in case the last controller died before it had taken note.
        is_new = hello.role == "journal" and not os.path.exists(spool.inbox)
        if is_new and hello.name not in self._announced:
            self._announced.add(hello.name)
            self._events.post("newcomers", hello.name)

    def serve(self, connection: FrameConnection, hello: Hello) -> None:
        """Answer an admitted pilot until its connection ends, which raises."""
        if hello.role == "journal":
            JournalReceiver(hello.name, _owner(hello), connection, self._events, self._gate).serve()
            return
        self._senders.add(sender := InboxSender(hello.name, connection, self._events))
        try:
            sender.serve()
        finally:
            self._senders.remove(sender)

    def is_behind(self) -> bool:
        """Whether a connected pilot has yet to receive some of its inbox."""
        with contextlib.suppress(OSError):
            return any(sender.is_behind() for sender in list(self._senders))
        return False


def _owner(hello: Hello) -> str:
    return f"sandboxed:{hello.owner}"
