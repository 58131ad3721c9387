"""Merge the folders of old allocations, so that many small runs leave few files.

A pack has the form of one allocation that has ended, so a lost store is rebuilt from it as from any
other. Journals are replayed oldest first, and so only neighbours are merged.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO, Final

from msgspec import structs

from jobyard.model import layout, messages
from jobyard.model.job import LOCAL
from jobyard.model.layout import ALLOCATIONS, Spool
from jobyard.model.messages import Finishing, LogSpan, Ran, Receipt, Started
from jobyard.model.order import Order
from jobyard.model.records import AllocationKind, AllocationRecord, Attempt
from jobyard.sites.allocations import Allocation
from jobyard.store import logs
from jobyard.store.store import Store
from jobyard.system import atomic, fresh
from jobyard.system.files import remove, remove_at_once, remove_quietly
from jobyard.system.mailbox import frame

_KEPT: Final = 8  # of the newest folders, which a reader may be looking at
_WORTHWHILE: Final = 24  # folders
_SMALL: Final = 1 << 20  # bytes; a larger folder stays, as its few names are no burden
_LARGEST_PACK: Final = 8 << 20
_MOST_PACKS: Final = 4  # at a time, so that no run's end is held up for long
_DRAFT: Final = f"{layout.TRASH}/pack"

_Folder = list[AllocationRecord]  # the members of one submission


def pack_old_allocations(store: Store) -> None:
    """Pack and commit. No attempt may be open. Raises `OSError`, and is safe to cut short."""
    if len(tokens := fresh.listdir(ALLOCATIONS)) < _WORTHWHILE:
        return
    folders: dict[str, _Folder] = defaultdict(list)
    for record in store.allocation_records():
        folders[record.token].append(record)
    listed = [folders[token] for token in sorted(tokens) if token in folders]
    if sum(not folder[0].is_large for folder in listed) < _WORTHWHILE:
        return
    since = listed[-_KEPT][0].submitted
    for neighbours in islice(_small_neighbours(store, listed[:-_KEPT]), _MOST_PACKS):
        _pack(store, [record for folder in neighbours for record in folder], since)
    store.commit()


def _small_neighbours(store: Store, folders: list[_Folder]) -> Iterator[list[_Folder]]:
    """Yield each series of two or more folders that can become one."""
    series: list[_Folder] = []
    total = 0
    for folder in folders:
        if (size := _size_if_packable(store, folder)) is not None:
            series.append(folder)
            total += size
        if size is None or total > _LARGEST_PACK:
            if len(series) > 1:
                yield series
            series, total = [], 0
    if len(series) > 1:
        yield series


def _size_if_packable(store: Store, folder: _Folder) -> int | None:
    first, path = folder[0], Spool(folder[0].name).folder
    if first.is_large or first.kind is AllocationKind.JOB:  # its site deletes that
        return None
    if any(one.kept or not one.closed for one in folder):
        return None
    files = [f"{path}/{name}" for name in fresh.listdir(path)]
    if not os.access(path, os.W_OK) or not all(os.access(one, os.R_OK) for one in files):
        return None  # a colleague's
    if (size := sum(fresh.stat(one).st_size for one in files)) <= _SMALL:
        return size
    store.save_allocation(structs.replace(first, is_large=True))
    return None


def _pack(store: Store, members: list[AllocationRecord], unused_before: float) -> None:
    first = members[0]
    token = layout.allocation_token(int(first.token[:-4], 16))  # which sorts in their place
    remove(_DRAFT)
    os.makedirs(_DRAFT)
    with (
        open(f"{_DRAFT}/0.inbox", "wb") as inbox,
        open(f"{_DRAFT}/0.journal", "wb") as journal,
        open(f"{_DRAFT}/0.log", "wb") as log,
    ):
        pack = _Pack(store, token, inbox, journal, log)
        for member in members:
            pack.add(Allocation(member))
        pack.finish()
    atomic.rename(store.gated(_DRAFT), Spool(token).folder)
    store.save_allocation(AllocationRecord(token, 0, LOCAL, first.submitted, closed=True))
    for attempt in pack.moved.values():
        store.save_attempt(attempt)
    store.commit(durable=True)
    for member in members:
        remove_at_once(store.gated(Spool(member.name).folder))
        if member.site == LOCAL:  # any other still says where its attempts ran
            store.delete_allocation(member.name)
    for path in pack.scripts:  # a run writes anew those that it needs
        if fresh.exists(path) and fresh.stat(path).st_mtime_ns / 1e9 < unused_before:
            remove_quietly(store.gated(path))
            if (folder := os.path.dirname(path)).endswith(".d") and not os.listdir(folder):
                remove_quietly(store.gated(folder))


class _Pack:
    """Writes the orders, receipts and logs of all attempts that started."""

    def __init__(
        self, store: Store, token: str, inbox: BinaryIO, journal: BinaryIO, log: BinaryIO
    ) -> None:
        self.moved: dict[int, Attempt] = {}  # by token: those whose logs are now here
        self.scripts: set[str] = set()  # the functions and attachments that they had
        self._store, self._token = store, token
        self._inbox, self._journal, self._log = inbox, journal, log
        inbox.write(frame(messages.Header(messages.FORMAT)) + frame(messages.WorkerSettings()))
        journal.write(frame(messages.Header(messages.FORMAT)))

    def add(self, allocation: Allocation) -> None:
        entries = allocation.journal.read_patiently()
        tokens = {one.token for one in entries if isinstance(one, Started | Receipt)}
        if not tokens:
            return
        for message in allocation.sent().read_patiently():
            for order in message.orders if type(message) is messages.Orders else ():
                if order.token in tokens:
                    self._add_order(order)
        stored = self._store.read_keys("attempts", Attempt, tokens)
        unproven = {one.order.token: one for one in stored}
        for attempt in unproven.values():
            self._move_log(attempt)
        for entry in entries:
            if type(entry) is messages.Joined:
                self._journal.write(frame(messages.Joined(entry.node)))
            elif isinstance(entry, Started | Ran):
                self._journal.write(frame(entry))
            elif type(receipt := entry.receipt if type(entry) is Finishing else entry) is Receipt:
                self._add_receipt(receipt)
                unproven.pop(receipt.token, None)
        for token, attempt in unproven.items():  # their worker died
            if attempt.outcome:
                self._add_receipt(Receipt(token, attempt.outcome))

    def finish(self) -> None:
        self._journal.write(frame(messages.Left()))
        for file in self._inbox, self._journal, self._log:
            file.flush()
            os.fsync(file.fileno())

    def _add_order(self, order: Order) -> None:
        executable = order.executable
        executable.argument = b""
        if not executable.values:  # a call's files are its client's, or other calls' values
            self.scripts.update(filter(None, (executable.function, *executable.attachments)))
        self._inbox.write(frame(messages.Orders([order])))

    def _add_receipt(self, receipt: Receipt) -> None:
        attempt = self.moved.get(receipt.token)
        self._journal.write(frame(structs.replace(receipt, log=attempt and attempt.log)))

    def _move_log(self, attempt: Attempt) -> None:
        offset = self._log.tell()
        if attempt.order.token not in self.moved and (
            length := sum(map(self._log.write, logs.read_log(attempt)))
        ):
            attempt.log = LogSpan(f"../{self._token}/0.log", offset, length)
            self.moved[attempt.order.token] = attempt
