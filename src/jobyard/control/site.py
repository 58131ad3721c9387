"""Watch the allocations of one site until each is known to be over."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

from jobyard.backends.base import Backend, Phase, Report, Ticket
from jobyard.control.books import Books
from jobyard.control.driver import Driver
from jobyard.control.link import Link
from jobyard.model import messages
from jobyard.model.messages import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Allocation
from jobyard.schedule.task import Task
from jobyard.worker.claim import claim

_ABSENCES: Final = 2  # answers without a job, before it counts as lost
_VOID: Final = "void"


class Site(ABC):
    poll_interval: float

    def __init__(
        self, name: str, backend: Backend[Any], books: Books, wake: Callable[[], None]
    ) -> None:
        self.name = name
        self.backend = backend
        self.books = books
        self.driver = Driver(wake)
        self.links = [link for link in books.links.values() if link.allocation.site == name]
        self._submitting: set[Link] = set()
        self._absences: dict[Link, int] = {}
        self._polling = False
        self._next_poll = 0.0

    @abstractmethod
    def place(self, task: Task, order: Order) -> Link:
        """Choose where an attempt runs. Nothing is sent until `send`."""

    @abstractmethod
    def send(self) -> None:
        """Hand out what has been placed, which the store now knows of."""

    def stop(self, link: Link, token: int, *, at_once: bool = False) -> None:
        link.inbox.add(messages.Stop([token], at_once))

    def wind_down(self) -> None:  # noqa: B027
        """Take back what has not started; nothing more will be placed."""

    def collect(self) -> None:
        """Take in the workers' journals, and the back end's answers."""
        self.driver.deliver()
        self._read_journals()
        self.links = [link for link in self.links if not link.over]
        if self.links and not self._polling and time.monotonic() >= self._next_poll:
            self._poll()

    def close(self) -> None:
        self.driver.close()
        self.backend.close()

    def new_link(self, token: str, index: int) -> Link:
        link = Link(Allocation(token, index, self.name, time.time()))
        self.books.links[link.allocation.name] = link
        self.books.store.allocations[link.allocation.name] = link.allocation
        link.is_ours = True
        self.links.append(link)
        self._submitting.add(link)
        return link

    def new_token(self) -> str:
        """Tokens sort by age, and differ between folders that share a cluster."""
        return f"{self.books.new_token():013x}{os.urandom(2).hex()}"

    def ticket(self, link: Link) -> Ticket:
        one = link.allocation
        return Ticket(one.token, one.index, one.native_id, one.submitted, self.spool_of(link))

    def spool_of(self, link: Link) -> str:
        return os.path.abspath(link.spool.folder)

    def _read_journals(self) -> None:
        for link in self.links:
            self.books.read(link)

    def _identify(self, link: Link, native_id: str) -> None:
        link.allocation.native_id = native_id
        self.books.store.allocations[link.allocation.name] = link.allocation

    def _poll(self) -> None:
        watched = [link for link in self.links if link not in self._submitting]
        nameless: dict[str, list[Link]] = {}
        for link in watched:
            if not link.allocation.native_id:
                nameless.setdefault(link.allocation.token, []).append(link)
        for token, links in nameless.items():
            ticket = self.ticket(links[0])
            find = partial(self.backend.find, token, ticket.submitted, ticket.spool)
            self.driver.call(find, partial(self._found, links))
        tickets = {self.ticket(link): link for link in watched if link.allocation.native_id}
        if watched:
            self._polling = True
            ask = partial(self.backend.poll, list(tickets)) if tickets else dict
            self.driver.call(ask, partial(self._polled, tickets))

    def _found(self, links: list[Link], answer: Mapping[int, str] | Exception) -> None:
        if isinstance(answer, Exception):
            self._unanswered(answer)
            return
        for link in links:
            if native_id := answer.get(link.allocation.index):
                self._identify(link, native_id)
            elif self._fence(link):  # it may yet be queued, but it can no longer run
                self.books.lose(link, Outcome(Cause.NODE_LOST))

    def _polled(
        self, links: Mapping[Ticket, Link], answer: Mapping[Ticket, Report] | Exception
    ) -> None:
        self._polling, self._next_poll = False, time.monotonic() + self.poll_interval
        if isinstance(answer, Exception):
            self._unanswered(answer)
            return
        for ticket, link in links.items():
            report = answer.get(ticket)
            if link.over:
                continue
            if report is None:
                self._unknown(link)
            elif report.phase is Phase.ABSENT:
                self._absences[link] = absences = self._absences.get(link, 0) + 1
                if absences >= _ABSENCES:
                    forgotten = f"{self.name} no longer knows of it"
                    self._ended(link, Report(Phase.ENDED, "", forgotten, Cause.NODE_LOST))
            else:
                self._absences.pop(link, None)
                self._reported(link, report)

    def _reported(self, link: Link, report: Report) -> None:
        if report.phase is Phase.ENDED:
            self._ended(link, report)

    def _ended(self, link: Link, report: Report) -> None:
        self._absences.pop(link, None)
        self._fence(link)
        self.books.read(link)
        if not link.over:
            self.books.lose(link, Outcome(report.cause or Cause.NODE_LOST, detail=report.reason))
            self.books.report_damage(link)

    def _fence(self, link: Link) -> bool:
        """Make sure that no worker starts from now on. False if one has."""
        try:
            return claim(link.spool, _VOID) or not os.path.isdir(link.spool.folder)
        except OSError:
            return False

    def _unknown(self, link: Link) -> None:  # noqa: B027
        """Silence proves nothing, so the allocation stays as it is."""

    def _unanswered(self, error: Exception) -> None:
        raise error
