"""The folders of one-job allocations: read their journals, and delete them when they are spent."""

from __future__ import annotations

import contextlib
import os
import time
from functools import partial
from typing import TYPE_CHECKING, Final

from jobyard.control.link import Link
from jobyard.control.sites.staging import Parcel
from jobyard.model.records import Allocation
from jobyard.worker.outputs import remove_at_once

if TYPE_CHECKING:
    from jobyard.control.sites.batch_site import BatchSite

_SHORTEST_LOOK: Final = 0.25  # seconds between looks at the journals
_FETCH_INTERVAL: Final = 1.0


class Spools:
    def __init__(self, site: BatchSite) -> None:
        self._site = site
        self._books = site.books
        self._members: dict[str, list[Link]] = {}  # by folder, until all of them are closed
        self._removals: list[str] = []  # on the far side
        self._fetching = False
        self._next_look = self._next_fetch = 0.0
        self._releasing, self._next_release = False, 0.0
        store = self._books.store
        stored = {
            one.name: one for one in store.read("allocations", Allocation)
        } | store.allocations
        leftovers = [
            Link(one) for one in stored.values() if one and one.site == site.name and one.closed
        ]
        self._kept = [link for link in (*site.links, *leftovers) if link.allocation.kept]
        for link in (*site.links, *leftovers):
            if link.allocation.direct:
                self.add(link)

    @property
    def has_chores(self) -> bool:
        return bool(self._removals or self._spent() or self._releasable())

    def add(self, link: Link) -> None:
        self._members.setdefault(link.spool.folder, []).append(link)

    def keep(self, link: Link) -> None:
        """The system has a record of it until it is released, which a later controller may do."""
        link.allocation.kept = True
        self._kept.append(link)

    def parcel(self, link: Link) -> Parcel:
        orders = [self._books.open[token].order for token in link.tokens]
        made = tuple(path for order in orders for path in order.files)
        saved = tuple(order.checkpoint_folder for order in orders if order.checkpoint_folder)
        saved += tuple(order.cargo.folder for order in orders if order.cargo)
        stays = self._books.staying(made) if self._site.staging.storage else {}
        one = link.allocation
        return Parcel(one.name, made, saved, one.carried, stays, shared=len(orders) > 1)

    def read(self) -> None:
        """One listing a folder shows which members have started."""
        began, site, staged = time.monotonic(), self._site, []
        if began < self._next_look:
            return
        for folder, members in self._members.items():
            live = [link for link in members if not link.over and link not in site.unsubmitted]
            names = set(os.listdir(folder) if live and os.path.isdir(folder) else ())
            for link in live:
                if f"{link.allocation.index}.journal" in names:
                    self._books.read(link)
            staged += [link for link in live if link.allocation.staged and not link.over]
        now = time.monotonic()
        self._next_look = now + max(_SHORTEST_LOOK, 10 * (now - began))
        if staged and not self._fetching and now >= self._next_fetch:
            self._fetching = True
            fetch = partial(site.staging.fetch, list(map(self.parcel, staged)))
            site.driver.call(fetch, self._fetched)

    def discard(self, path: str) -> None:
        """Delete the far side's copy, if there is one."""
        if self._site.staging.is_remote:
            self._removals.append(path)

    def clear(self) -> None:
        """Only right after a commit, when all that is closed is also stored."""
        if (
            not self._releasing
            and time.monotonic() >= self._next_release
            and (links := self._releasable())
        ):
            self._releasing = True
            release = partial(self._site.backend.release, list(map(self._site.ticket, links)))
            self._site.driver.call(release, partial(self._released, links))
        for folder in self._spent():
            with contextlib.suppress(OSError):
                remove_at_once(folder)  # or a duplicate could find its orders and no claim
            for link in self._members.pop(folder):
                self._books.store.allocations[link.allocation.name] = None
            self.discard(folder)
        if self._removals:
            paths, self._removals = self._removals, []
            self._site.driver.call(partial(self._site.staging.remove, paths), self._site.complain)

    def _releasable(self) -> list[Link]:
        return [link for link in self._kept if link.allocation.closed]

    def _released(self, links: list[Link], error: Exception | None) -> None:
        self._releasing = False
        if error:
            self._next_release = time.monotonic() + 5 * _FETCH_INTERVAL
            self._site.complain(error)
            return
        for link in links:
            link.allocation.kept = False
            self._books.save(link)
        self._kept = [link for link in self._kept if link.allocation.kept]

    def _fetched(self, late: set[str] | Exception) -> None:
        error = late if isinstance(late, Exception) else None
        self._fetching, self._next_look = False, 0.0
        self._next_fetch = time.monotonic() + _FETCH_INTERVAL * (5 if error else 1)
        if error or self._site.staging.is_remote:
            self._site.complain(error)

    def _spent(self) -> list[str]:
        """A job that was submitted ahead needs its parents' journals until it has started."""
        spent = [
            folder
            for folder, members in self._members.items()
            if all(
                link.allocation.closed and not link.allocation.kept for link in reversed(members)
            )
        ]
        needed = spent and any(
            parent.allocation for one in self._books.open.values() for parent in one.order.parents
        )
        return [] if needed else spent
