"""Read the journals of one-job allocations, and delete their folders once they are closed."""

from __future__ import annotations

import contextlib
import time
from functools import partial
from typing import Final

from jobyard.sites.allocations import Allocation
from jobyard.sites.batch_client import BatchClient
from jobyard.sites.staging import ReturnedFiles
from jobyard.system import fresh
from jobyard.system.files import remove_at_once
from jobyard.transfer.manifest import Manifest

_SHORTEST_LOOK: Final = 0.25  # seconds between looks at the journals
_FETCH_INTERVAL: Final = 1.0


class AllocationFolders:
    def __init__(self, client: BatchClient) -> None:
        self._client = client
        self._context = client.context
        self._members: dict[str, list[Allocation]] = {}  # by folder, until all of them are closed
        self._removals: list[str] = []  # on a remote site
        self._is_fetching = self._is_releasing = False
        self._next_look = self._next_fetch = self._next_release = 0.0
        records = self._context.store.allocation_records()
        closed = [Allocation(one) for one in records if one.site == client.name and one.closed]
        for allocation in (*client.allocations, *closed):
            if allocation.record.kept and allocation.is_mine:
                client.unreleased.append(allocation)
            if allocation.is_for_one_job:
                self.add(allocation)

    @property
    def has_cleanup(self) -> bool:
        return bool(self._removals or self._spent() or self._releasable())

    def add(self, allocation: Allocation) -> None:
        self._members.setdefault(allocation.spool.folder, []).append(allocation)

    def returned_files(self, allocation: Allocation) -> ReturnedFiles:
        manifest = Manifest(allocation.spool, allocation.orders)
        stays = self._context.staying(manifest.outputs) if self._client.staging.storage else {}
        return ReturnedFiles(allocation.name, manifest, allocation.is_carried, stays)

    def read_journals(self) -> None:
        """Read the journals of the allocations that have started, listing each folder once."""
        began, client, copied = time.monotonic(), self._client, []
        if began < self._next_look:
            return
        for folder, members in self._members.items():
            live = [one for one in members if not one.is_over and one not in client.unsubmitted]
            names = set(fresh.listdir(folder) if live else ())
            for allocation in live:
                if f"{allocation.record.index}.journal" in names:
                    self._context.events.read_journal(allocation)
            copied += [one for one in live if one.copies_files and not one.is_over]
        now = time.monotonic()
        self._next_look = now + max(_SHORTEST_LOOK, 10 * (now - began))
        if copied and not self._is_fetching and now >= self._next_fetch:
            self._is_fetching = True
            fetch = partial(client.staging.fetch, list(map(self.returned_files, copied)))
            client.call(fetch, self._fetched)

    def discard(self, path: str) -> None:
        """Have the remote site's copy of a path deleted, if it has one."""
        if self._client.staging.is_remote:
            self._removals.append(path)

    def delete_spent(self) -> None:
        """Delete what closed allocations have left. Their closing must have been committed."""
        client, is_due = self._client, time.monotonic() >= self._next_release
        if not self._is_releasing and is_due and (closed := self._releasable()):
            self._is_releasing = True
            release = partial(client.backend.release, list(map(client.ticket, closed)))
            client.call(release, partial(self._released, closed))
        for folder in self._spent():
            with contextlib.suppress(OSError):
                remove_at_once(folder)  # or a duplicate could find its orders and no claim
            for allocation in self._members.pop(folder):
                self._context.store.delete_allocation(allocation.name)
            self.discard(folder)
        if self._removals:
            paths, self._removals = self._removals, []
            client.call(partial(client.staging.remove, paths), client.report_error)

    def _releasable(self) -> list[Allocation]:
        return [one for one in self._client.unreleased if one.record.closed]

    def _released(self, allocations: list[Allocation], error: Exception | None) -> None:
        client, self._is_releasing = self._client, False
        if error:
            self._next_release = time.monotonic() + 5 * _FETCH_INTERVAL
            client.report_error(error)
            return
        for allocation in allocations:
            allocation.record.kept = False
            self._context.allocations.save(allocation)
        client.unreleased = [one for one in client.unreleased if one.record.kept]

    def _fetched(self, late: set[str] | Exception) -> None:
        error = late if isinstance(late, Exception) else None
        self._is_fetching, self._next_look = False, 0.0
        self._next_fetch = time.monotonic() + _FETCH_INTERVAL * (5 if error else 1)
        if error or self._client.staging.is_remote:
            self._client.report_error(error)

    def _spent(self) -> list[str]:
        """List the folders that can go. None can while a job submitted ahead may read a journal."""
        spent = [
            folder
            for folder, members in self._members.items()
            if all(one.record.closed and not one.record.kept for one in reversed(members))
        ]
        attempts = (a for one in self._context.allocations.values() for a in one.attempts.values())
        needed = spent and any(
            parent.allocation for a in attempts for parent in a.order.peers.parents
        )
        return [] if needed else spent
