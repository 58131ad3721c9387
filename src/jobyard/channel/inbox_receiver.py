"""Receive a sandboxed pilot's inbox: each order's files, then its line."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Final

from jobyard.channel import mirror, protocol, trees
from jobyard.channel.connection import FrameConnection
from jobyard.channel.protocol import FileRequest, LineChunk, Pull, Welcome
from jobyard.model.files import FileState
from jobyard.model.layout import Spool
from jobyard.model.messages import Close, Orders, Receipt
from jobyard.model.order import Order
from jobyard.system.files import remove, remove_quietly
from jobyard.system.observe import observe
from jobyard.transfer.manifest import IMMUTABLE, Manifest
from jobyard.transfer.rename import update_in_place

_PATHS_A_FRAME: Final = 256


class InboxReceiver:
    def __init__(self, spool: Spool, wake_worker: Callable[[], None]) -> None:
        self.wanted = threading.Event()
        self.was_dismissed = False
        self._spool, self._wake_worker = spool, wake_worker
        self._staging = f"{spool.stem}.arriving"  # is there only while a copy is under way
        self._draft = f"{self._staging}/draft"
        self._seen: dict[str, FileState] = {}
        self._fetched: dict[str, tuple[str, str]] = {}  # the digest asked for, and the copy's
        self._owed: dict[int, tuple[str, ...]] = {}  # outputs that the controller lacks

    def note_receipt(self, receipt: Receipt) -> None:
        """Remember the digests of what was made here, so that it is not read again."""
        self._seen.update(
            (state.path, state) for state in receipt.outputs or () if not state.is_unread
        )

    def note_delivered(self, is_open: Callable[[int], bool]) -> None:
        for token in list(self._owed):
            if not is_open(token):
                del self._owed[token]

    def serve(self, connection: FrameConnection, _: Welcome) -> None:
        inbox = self._spool.inbox
        offset = mirror.whole_size(inbox)
        while True:
            self.wanted.clear()
            connection.send(Pull(offset, mirror.tail(inbox, offset)))
            data = connection.finish_lines(connection.expect(LineChunk))
            for line, message in mirror.parse(data, mirror.INBOX):
                orders = message.orders if isinstance(message, Orders) else []
                for order in orders:
                    self._fetch(connection, order)
                self.was_dismissed |= isinstance(message, Close)
                mirror.write_at(inbox, offset, line)
                offset += len(line)
                self._owed.update((order.token, order.outputs) for order in orders)
                self._wake_worker()
            if not data:
                self.wanted.wait(protocol.PING_INTERVAL)

    def _fetch(self, connection: FrameConnection, order: Order) -> None:
        needs = Manifest(self._spool, [order]).inputs
        missing = [path for path, digest in needs.items() if not self._has(path, digest)]
        if not missing:
            return
        os.makedirs(self._staging, exist_ok=True)
        try:
            for start in range(0, len(missing), _PATHS_A_FRAME):
                paths = missing[start : start + _PATHS_A_FRAME]
                connection.send(FileRequest(order.token, paths))
                for path in paths:
                    remove(self._draft)
                    trees.receive_tree(connection, self._draft)
                    update_in_place(self._draft, path, self._owed_within(path))
                    if needs[path] not in ("", IMMUTABLE) and (digest := self._digest(path)):
                        self._fetched[path] = needs[path], digest
        finally:
            remove_quietly(self._staging)

    def _digest(self, path: str) -> str | None:
        if (state := observe(path, self._seen.get(path))) is None:
            return None
        self._seen[path] = state
        return state.digest

    def _has(self, path: str, digest: str) -> bool:
        """Whether that version is here. A copy's digest can differ, by coarse clocks or links."""
        if digest == IMMUTABLE:
            return os.path.exists(path)
        found = self._digest(path) if digest else None
        return found == digest or self._fetched.get(path) == (digest, found)

    def _owed_within(self, folder: str) -> set[str]:
        if not os.path.isdir(folder):
            return set()
        owed = (path for paths in list(self._owed.values()) for path in paths)
        return {path for path in owed if path.startswith(f"{folder}/")}
