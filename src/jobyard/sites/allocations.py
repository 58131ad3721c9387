"""The controller's end of each open allocation."""

from __future__ import annotations

import time
from collections.abc import Callable

from jobyard.model import messages
from jobyard.model.layout import allocation_token
from jobyard.model.order import Order
from jobyard.model.records import AllocationKind, AllocationRecord, Attempt, FileAccess
from jobyard.store.store import Store
from jobyard.system.process_id import is_this_user, this_user
from jobyard.worker.client import WorkerClient


class Allocation(WorkerClient):
    """One worker's place: its stored record, its inbox and journal, and what is known of it."""

    def __init__(self, record: AllocationRecord) -> None:
        super().__init__(record.name)
        self.record = record
        self.attempts: dict[int, Attempt] = {}  # by token, until each is complete
        self.node = ""
        self.offer: messages.Offer | None = None  # from a pilot that has joined
        self.is_over = False  # no process of it is left, and none will start
        self.is_suspect = False  # something suggests that it has ended, so it is worth asking
        self.crash = ""  # the error of which its worker has died
        self.has_run = False  # by the scheduler's word
        self.awaits_verdict = False  # it has a receipt that only the scheduler can interpret
        self.is_ours = False  # this controller made it, or sends it jobs

    @property
    def native_id(self) -> str:
        return self.record.native_id

    @property
    def is_mine(self) -> bool:
        """Whether it is this user's. No site is given any other, so none gets our orders."""
        return is_this_user(self.record.user)

    @property
    def is_for_one_job(self) -> bool:
        return self.record.kind is AllocationKind.JOB

    @property
    def is_by_hand(self) -> bool:
        return self.record.kind is AllocationKind.BY_HAND

    @property
    def copies_files(self) -> bool:
        return self.record.files is not FileAccess.SHARED

    @property
    def is_carried(self) -> bool:
        return self.record.files is FileAccess.CARRIED

    @property
    def is_waiting(self) -> bool:
        """Whether it is in its scheduler's queue, as far as is known."""
        has_begun = self.node or self.has_run or self.is_over
        return bool(self.native_id) and not (has_begun or self.record.cancelling)

    @property
    def orders(self) -> list[Order]:
        return [self.attempts[token].order for token in sorted(self.attempts)]


class Allocations(dict[str, Allocation]):
    """The allocations of all sites by name, until each is over and its attempts are complete."""

    def __init__(self, store: Store, new_token: Callable[[], int]) -> None:
        self._store = store
        self._new_token = new_token

    def new_token(self) -> str:
        """A name for a submission, which its members share."""
        return allocation_token(self._new_token())

    def create(
        self, site: str, token: str, index: int, kind: AllocationKind, files: FileAccess
    ) -> Allocation:
        record = AllocationRecord(token, index, site, time.time(), kind, files, user=this_user())
        allocation = self.add(record)
        allocation.is_ours = True
        self.save(allocation)
        return allocation

    def add(self, record: AllocationRecord) -> Allocation:
        allocation = self[record.name] = Allocation(record)
        return allocation

    def mine(self) -> list[Allocation]:
        return [one for one in self.values() if one.is_mine]

    def save(self, allocation: Allocation) -> None:
        self._store.save_allocation(allocation.record)

    def close_if_done(self, allocation: Allocation) -> None:
        if allocation.is_over and not allocation.attempts and allocation.name in self:
            del self[allocation.name]
            allocation.record.closed = True
            self.save(allocation)
