"""A sandboxed pilot's end of its journal: each receipt's files, then its line."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from jobyard.channel import ledger, mirror, protocol, trees
from jobyard.channel.fetcher import Fetcher
from jobyard.channel.protocol import Breach, Log, Output, Ping, Stored, Welcome
from jobyard.channel.wire import Wire
from jobyard.model.layout import Spool
from jobyard.model.messages import Receipt


class Sender:
    def __init__(self, spool: Spool, fetcher: Fetcher, on_progress: Callable[[], None]) -> None:
        self.wanted = threading.Event()
        self.stored = 0  # how much of the journal the controller has confirmed
        self._spool, self._fetcher, self._on_progress = spool, fetcher, on_progress

    def converse(self, wire: Wire, welcome: Welcome) -> None:
        if welcome.stored > mirror.size_of(self._spool.journal):
            raise Breach("the controller has a journal for it that another has written")
        self.stored = welcome.stored
        book = ledger.Ledger(self._spool, self.stored)
        while True:
            self._fetcher.note_delivered(lambda token: book.find(token) is not None)
            self._on_progress()
            self.wanted.clear()
            if not (data := mirror.read_lines(self._spool.journal, self.stored)):
                self.wanted.wait(protocol.PING_INTERVAL)
                data = mirror.read_lines(self._spool.journal, self.stored)
            self._send(wire, book, data)
            wire.send(Ping())  # even with no news: that is how a lost connection shows
            self.stored = wire.expect(Stored).size

    def _send(self, wire: Wire, book: ledger.Ledger, data: bytes) -> None:
        lines = bytearray()

        def flush() -> None:
            if lines:
                wire.send_lines(bytes(lines))
                lines.clear()

        for line, entry in mirror.parse(data, mirror.JOURNAL):
            paths, log = [], b""
            if isinstance(entry, Receipt) and (order := book.find(entry.token)):
                self._fetcher.note_receipt(entry)
                paths = list(filter(os.path.lexists, ledger.products(order, self._spool)))
                if (span := entry.log) and span.file == os.path.basename(self._spool.log):
                    log = mirror.read_span(self._spool.log, span.offset, span.length)
                if paths or log:
                    flush()  # earlier news need not wait for a long copy
                for path in paths:
                    wire.send(Output(order.token, path))
                    trees.send_tree(wire, path)
                if log:
                    wire.send(Log(log))
            lines += line
            if paths or log:
                flush()
            for token in ledger.ended_by(entry):
                if book.find(token):
                    del book.open[token]
        flush()
