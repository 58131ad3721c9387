"""Cancel allocations again and again, until the scheduler says that they have ended."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Final

from jobyard.control.link import Link
from jobyard.model.outcome import Cause, Outcome

if TYPE_CHECKING:
    from jobyard.control.sites.batch_site import BatchSite

_LONGEST_GAP: Final = 15.0


class Canceller:
    def __init__(self, site: BatchSite) -> None:
        self._site = site
        self._books = site.books
        self._due = {link: 0.0 for link in site.links if link.allocation.doomed}
        # A job gets its grace before a second request, which some systems take for KILL.
        self._gap = max(site.terms.grace + 1, min(site.pace.longest, _LONGEST_GAP))

    def doom(self, link: Link) -> None:
        """The intent is stored, so a later controller goes on with it."""
        link.allocation.doomed = True
        self._books.save(link)
        self._due[link] = 0.0

    def take_back(self, links: Iterable[Link]) -> None:
        """Cancel only those that have not started, which taking their claim proves."""
        if named := {link.allocation.name: link for link in links}:
            fence = partial(self._site.staging.fence, list(named))
            self._site.driver.call(fence, partial(self._fenced, named))

    def send(self) -> None:
        site, now = self._site, time.monotonic()
        self._due = {link: due for link, due in self._due.items() if not link.over}
        links = [
            link for link, due in self._due.items() if due <= now and link.allocation.native_id
        ]
        if not links:
            return
        if not all(self._due[link] for link in links):
            site.pace.hurry()
        self._due.update(dict.fromkeys(links, now + self._gap))
        cancel = partial(site.backend.cancel, list(map(site.ticket, links)))
        site.driver.call(cancel, partial(self._cancelled, links))

    def _cancelled(self, links: list[Link], error: Exception | None) -> None:
        if error:
            self._site.complain(error)
            return
        for link in links:
            if not link.tokens and not link.over:  # with no job, it needs no more watching
                self._books.lose(link, Outcome(Cause.CANCELLED))

    def _fenced(self, links: Mapping[str, Link], void: set[str] | Exception) -> None:
        if isinstance(void, Exception):
            self._site.complain(void)
            return
        for link in (links[name] for name in void if not links[name].over):
            for token in list(link.tokens):
                self._books.give_back(token)
            self.doom(link)
