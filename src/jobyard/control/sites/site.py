"""Watch the allocations of one site until each is known to be over."""

from __future__ import annotations

import contextlib
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from msgspec import Struct

from jobyard.backends.base import Backend, Node, Phase, Report, Ticket, Unavailable
from jobyard.control.books import Books
from jobyard.control.link import Link
from jobyard.control.sites.driver import Driver
from jobyard.control.sites.pace import Pace
from jobyard.model import messages
from jobyard.model.messages import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Allocation
from jobyard.model.resources import Resources
from jobyard.schedule.task import Task
from jobyard.worker.claim import fence


class Answers(Struct):
    """What one round of questions brought, by the allocation's name."""

    found: dict[str, str] = {}  # the native ids of those that had none
    reports: dict[str, Report] = {}
    ended: set[str] = set()  # of those with a report
    void: set[str] = set()  # of those with none: no worker has started, and none can now


class Site(ABC):
    def __init__(
        self, name: str, backend: Backend[Any], books: Books, wake: Callable[[], None], poll: float
    ) -> None:
        self.name = name
        self.backend = backend
        self.books = books
        self.driver = Driver(wake)
        self.folder = os.getcwd()  # as the site's commands know it
        self.links = [link for link in books.links.values() if link.allocation.site == name]
        self.unsubmitted: set[Link] = set()
        self.pace = Pace(poll)
        self._polling = False
        self._nodes: list[Node] | None = None

    def copies_files(self, task: Task) -> bool:
        """Whether the job will run on a node that shares no files with us."""
        return False

    def place(self, task: Task, order: Order) -> Link:
        """Choose where an attempt runs. Nothing is sent until `send`."""
        return self.place_together(task, [order], order.resources)

    @abstractmethod
    def place_together(self, task: Task, orders: list[Order], resources: Resources) -> Link:
        """`task` is any of the jobs, and `resources` what they need in all."""

    def largest_node(self) -> Resources | None:
        """Blocks briefly, the first time. None if the system does not say."""
        if self._nodes is None:
            self._nodes = []
            with contextlib.suppress(Unavailable):
                self._nodes = [n for n in self.backend.survey().nodes if n.usable and n.cores]
        if not (nodes := self._nodes):
            return None
        sizes = zip(*((node.cores, node.memory, node.gpus) for node in nodes), strict=True)
        cores, memory, gpus = map(max, sizes)
        return Resources(cores, memory, gpus)

    @abstractmethod
    def send(self) -> None:
        """Hand out what has been placed, which the store now knows of."""

    @abstractmethod
    def wind_down(self) -> None:
        """Take back what has not started; nothing more will be placed."""

    def stop(self, link: Link, token: int, *, at_once: bool = False) -> None:
        link.inbox.add(messages.Stop([token], at_once))

    def tend(self) -> None:  # noqa: B027
        """Attempts have been settled, and new ones are about to be placed."""

    def steer(self) -> None:  # noqa: B027
        """Ask for allocations, or give some up, in the light of the work that is still ready."""

    def discard(self, path: str) -> None:  # noqa: B027
        """A temporary file has been deleted here."""

    @property
    def is_leaving(self) -> bool:
        """Whether it is worth waiting a moment longer before the controller exits."""
        return any(link.is_ours and not link.tokens for link in self.links if not link.over)

    def collect(self) -> None:
        """Take in the workers' journals, and the back end's answers."""
        self.driver.deliver()
        self._read_journals()
        self.links = [link for link in self.links if not link.over]
        if not self._polling and not self.unsubmitted.issuperset(self.links):
            urgent = self._has_urgent_question()
            if self.pace.is_due(time.monotonic(), urgent=urgent):
                self._poll(urgent)

    def close(self) -> None:
        self.driver.close()
        self.backend.close()

    def new_link(self, token: str, index: int) -> Link:
        link = Link(Allocation(token, index, self.name, time.time()))
        link.is_ours = True
        self.books.links[link.allocation.name] = link
        self.books.save(link)
        self.links.append(link)
        self.unsubmitted.add(link)
        return link

    def ticket(self, link: Link) -> Ticket:
        one = link.allocation
        spool = os.path.join(self.folder, link.spool.folder)
        return Ticket(one.token, one.index, one.native_id, one.submitted, spool)

    def _read_journals(self) -> None:
        for link in self.links:
            self.books.read(link)

    def _has_urgent_question(self) -> bool:
        return False

    def _poll(self, urgent: bool) -> None:
        links = [link for link in self.links if link not in self.unsubmitted]
        tickets = {link.allocation.name: self.ticket(link) for link in links}
        self._polling = True
        self.driver.call(self._question(links, tickets), partial(self._polled, links, urgent))

    def _question(self, links: list[Link], tickets: Mapping[str, Ticket]) -> Callable[[], Answers]:
        return partial(self._ask, tickets)

    def _ask(self, tickets: Mapping[str, Ticket]) -> Answers:
        """Runs on the site's thread."""
        answers, known = Answers(), {name: t for name, t in tickets.items() if t.native_id}
        nameless = {name: ticket for name, ticket in tickets.items() if name not in known}
        found = {
            token: self.backend.find(token, ticket.submitted, ticket.spool)
            for token, ticket in {ticket.token: ticket for ticket in nameless.values()}.items()
        }
        for name, ticket in nameless.items():
            if native_id := found[ticket.token].get(ticket.index):
                answers.found[name] = native_id
        # These may yet turn up in the queue, but then they will find their claim taken.
        answers.void = self._fence(nameless.keys() - answers.found.keys())
        reports = self.backend.poll(list(known.values())) if known else {}
        answers.reports = {name: reports[one] for name, one in known.items() if one in reports}
        answers.ended = {name for name, r in answers.reports.items() if r.phase is Phase.ENDED}
        return answers

    def _fence(self, allocations: Collection[str]) -> set[str]:
        return set(filter(fence, allocations))

    def _polled(self, links: list[Link], urgent: bool, answers: Answers | Exception) -> None:
        self._polling = False
        self.pace.asked(time.monotonic(), urgent=urgent)
        if isinstance(answers, Exception):
            self._unanswered(answers)
            return
        for link in links:
            name = link.allocation.name
            if link.over:
                continue
            if name in answers.found:
                self.books.identify(link, answers.found[name])
            elif name in answers.ended:
                self.books.read(link)
                self._ended(link, answers.reports[name])
                self.books.report_damage(link)
            elif name in answers.reports:
                self._reported(link, answers.reports[name])
            elif name in answers.void:
                self.books.lose(link, Outcome(Cause.NODE_LOST))
            else:
                self._unknown(link)

    def _reported(self, link: Link, report: Report) -> None:  # noqa: B027
        """It has not ended."""

    @abstractmethod
    def _ended(self, link: Link, report: Report) -> None: ...

    @abstractmethod
    def _unknown(self, link: Link) -> None:
        """Silence proves nothing, so the allocation must stay as it is."""

    def _unanswered(self, error: Exception) -> None:
        raise error
