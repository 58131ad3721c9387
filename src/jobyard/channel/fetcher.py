"""A sandboxed pilot's end of its inbox: each order's files, then its line."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Final

from jobyard.channel import ledger, mirror, protocol, trees
from jobyard.channel.protocol import Lines, Pull, Want, Welcome
from jobyard.channel.wire import Wire
from jobyard.model.files import FileState, folders_above
from jobyard.model.layout import Spool
from jobyard.model.messages import Close, Order, Orders, Receipt
from jobyard.worker.observe import observe
from jobyard.worker.outputs import remove, remove_quietly

_PATHS_A_FRAME: Final = 256


class Fetcher:
    def __init__(self, spool: Spool, ring_worker: Callable[[], None]) -> None:
        self.wanted = threading.Event()
        self.was_dismissed = False
        self._spool, self._ring_worker = spool, ring_worker
        self._staging = f"{spool.stem}.arriving"  # is there only while a copy is under way
        self._draft = f"{self._staging}/draft"
        self._seen: dict[str, FileState] = {}
        self._fetched: dict[str, tuple[str, str]] = {}  # the digest asked for, and the copy's
        self._owed: dict[int, tuple[str, ...]] = {}  # outputs that the controller lacks

    def note_receipt(self, receipt: Receipt) -> None:
        """So that what was made here is not read again for its digest."""
        self._seen.update((state.path, state) for state in receipt.outputs or ())

    def note_delivered(self, is_open: Callable[[int], bool]) -> None:
        for token in list(self._owed):
            if not is_open(token):
                del self._owed[token]

    def converse(self, wire: Wire, _: Welcome) -> None:
        inbox = self._spool.inbox
        offset = mirror.whole_size(inbox)
        while True:
            self.wanted.clear()
            wire.send(Pull(offset, mirror.tail(inbox, offset)))
            data = wire.finish_lines(wire.expect(Lines))
            for line, message in mirror.parse(data, mirror.INBOX):
                orders = message.orders if isinstance(message, Orders) else []
                for order in orders:
                    self._fetch(wire, order)
                self.was_dismissed |= isinstance(message, Close)
                mirror.write_at(inbox, offset, line)
                offset += len(line)
                self._owed.update((order.token, order.outputs) for order in orders)
                self._ring_worker()
            if not data:
                self.wanted.wait(protocol.PING_INTERVAL)

    def _fetch(self, wire: Wire, order: Order) -> None:
        needs = ledger.needs(order)
        for path in filter(os.path.exists, (order.function, *order.attachments)):
            needs.pop(path, None)  # it is named by its digest
        missing = [path for path, digest in needs.items() if not self._has(path, digest)]
        if not missing:
            return
        os.makedirs(self._staging, exist_ok=True)
        try:
            for start in range(0, len(missing), _PATHS_A_FRAME):
                paths = missing[start : start + _PATHS_A_FRAME]
                wire.send(Want(order.token, paths))
                for path in paths:
                    remove(self._draft)
                    trees.receive_tree(wire, self._draft)
                    self._install(path)
                    if needs[path] and (digest := self._digest(path)):
                        self._fetched[path] = needs[path], digest
        finally:
            remove_quietly(self._staging)

    def _digest(self, path: str) -> str | None:
        if (state := observe(path, self._seen.get(path))) is None:
            return None
        self._seen[path] = state
        return state.digest

    def _has(self, path: str, digest: str) -> bool:
        """A copy's digest can differ, where clocks are coarser or links were followed."""
        found = self._digest(path) if digest else None
        return found == digest or self._fetched.get(path) == (digest, found)

    def _install(self, path: str) -> None:
        """Into an existing folder file by file, as running jobs may read and write there."""
        spared: set[str] = set()
        if os.path.isdir(path):
            owed = (one for paths in list(self._owed.values()) for one in paths)
            spared = {one for one in owed if one.startswith(f"{path}/")}
        holders = {parent for one in spared for parent in folders_above(one)}
        waiting = [(self._draft, path)]
        while waiting:
            draft, final = waiting.pop()
            if final in spared:
                continue
            is_folder = os.path.isdir(draft)
            if (is_folder or final in holders) and _is_real_folder(final):
                os.chmod(final, os.stat(final).st_mode | 0o700)
                names = {*os.listdir(final), *(os.listdir(draft) if is_folder else ())}
                waiting += ((f"{draft}/{name}", f"{final}/{name}") for name in names)
            elif os.path.exists(draft):
                trees.place(draft, final)
            elif os.path.lexists(final):
                remove(final)


def _is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
