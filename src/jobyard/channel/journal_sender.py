"""Send a sandboxed pilot's journal: each receipt's files, then its line."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from jobyard.channel import mirror, open_orders, protocol, trees
from jobyard.channel.connection import FrameConnection
from jobyard.channel.inbox_receiver import InboxReceiver
from jobyard.channel.protocol import Log, Output, Ping, ProtocolError, Stored, Welcome
from jobyard.model.layout import Spool
from jobyard.model.messages import Receipt
from jobyard.transfer.manifest import Manifest


class JournalSender:
    def __init__(
        self, spool: Spool, receiver: InboxReceiver, on_progress: Callable[[], None]
    ) -> None:
        self.wanted = threading.Event()
        self.stored = 0  # how much of the journal the controller has confirmed
        self._spool, self._receiver, self._on_progress = spool, receiver, on_progress

    def serve(self, connection: FrameConnection, welcome: Welcome) -> None:
        if welcome.stored > mirror.size_of(self._spool.journal):
            raise ProtocolError("the controller has a journal for it that another has written")
        self.stored = welcome.stored
        orders = open_orders.OpenOrders(self._spool, self.stored)
        while True:
            self._receiver.note_delivered(lambda token: orders.find(token) is not None)
            self._on_progress()
            self.wanted.clear()
            if not (data := mirror.read_lines(self._spool.journal, self.stored)):
                self.wanted.wait(protocol.PING_INTERVAL)
                data = mirror.read_lines(self._spool.journal, self.stored)
            self._send(connection, orders, data)
            connection.send(Ping())  # even with no news: that is how a lost connection shows
            self.stored = connection.expect(Stored).size

    def _send(
        self, connection: FrameConnection, orders: open_orders.OpenOrders, data: bytes
    ) -> None:
        lines = bytearray()

        def flush() -> None:
            if lines:
                connection.send_lines(bytes(lines))
                lines.clear()

        for line, entry in mirror.parse(data, mirror.JOURNAL):
            paths, log = [], b""
            if isinstance(entry, Receipt) and (order := orders.find(entry.token)):
                self._receiver.note_receipt(entry)
                paths = list(filter(os.path.lexists, Manifest(self._spool, [order]).results))
                if (span := entry.log) and span.file == os.path.basename(self._spool.log):
                    log = mirror.read_span(self._spool.log, span.offset, span.length)
                if paths or log:
                    flush()  # earlier news need not wait for a long copy
                for path in paths:
                    connection.send(Output(order.token, path))
                    trees.send_tree(connection, path)
                if log:
                    connection.send(Log(log))
            lines += line
            if paths or log:
                flush()
            orders.close(entry)
        flush()
