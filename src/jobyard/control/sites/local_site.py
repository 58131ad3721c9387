"""Feed one worker on this machine."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from typing import Final

from msgspec import structs

from jobyard.backends.base import Report, Submission
from jobyard.backends.local import LocalBackend, LocalOptions
from jobyard.backends.transport import LocalTransport
from jobyard.control.books import Books
from jobyard.control.link import Link
from jobyard.control.queries.logs import tail_of_file
from jobyard.control.sites.site import Site
from jobyard.model import messages
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL
from jobyard.model.messages import Order, Terms
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.resources import Resources
from jobyard.schedule.task import Task
from jobyard.worker.identity import ProcessId

_POLL: Final = 0.25
_MOST_FALSE_STARTS: Final = 3


class LocalSite(Site):
    """An earlier run's worker only finishes what it has: new jobs get today's environment."""

    def __init__(self, books: Books, wake: Callable[[], None], terms: Terms) -> None:
        super().__init__(LOCAL, LocalBackend(LocalOptions(), LocalTransport()), books, wake, _POLL)
        self.backend.check()
        self._terms = terms
        self._terms_sent: Terms | None = None
        self._pilot: Link | None = None
        self._orders: list[Order] = []
        self._launched: Link | None = None
        self._false_starts = 0
        self._unreachable: set[Link] = set()
        for link in self.links:
            link.inbox.add(terms, messages.Close())

    def place_together(self, task: Task, orders: list[Order], resources: Resources) -> Link:
        if self._pilot is None or self._pilot.over:
            self._pilot, self._terms_sent = (
                self.new_link(self.books.new_allocation_token(), 0),
                None,
            )
            self._orders.clear()
        self._orders += orders
        return self._pilot

    def stop(self, link: Link, token: int, *, at_once: bool = False) -> None:
        self._queue_orders()
        super().stop(link, token, at_once=at_once)

    def wind_down(self) -> None:
        if self._pilot:
            self._queue_orders()
            self._pilot.inbox.add(messages.Close())
            self._pilot = None

    def send(self) -> None:
        self._queue_orders()
        for link in self.links:
            link.send()
        for link in self.unsubmitted - {self._launched}:
            self._launched = link
            self.driver.call(
                partial(self.backend.submit, self._submission(link)), partial(self._submitted, link)
            )

    def _queue_orders(self) -> None:
        if not self._orders or not self._pilot:
            return
        capacity = self.books.scheduler.capacity
        inherited = [
            self.books.open[token].order.resources
            for link in self.links
            if link is not self._pilot
            for token in link.tokens
        ]
        terms = structs.replace(
            self._terms,
            cores=max(1, capacity.cores - sum(one.cores for one in inherited)),
            memory=max(1, capacity.memory - sum(one.memory for one in inherited)),
        )
        if terms != self._terms_sent:
            self._terms_sent = terms
            self._pilot.inbox.add(terms)
        seen, lease = self._pilot.journal.offset, self.books.store.lease_number
        self._pilot.inbox.add(messages.Orders(self._orders, seen, lease=lease))
        self._orders = []

    def _submission(self, link: Link) -> Submission[LocalOptions]:
        script = "exec " + shlex.join(worker_command(sys.executable, link.allocation.name))
        token, spool = link.allocation.token, self.ticket(link).spool
        return Submission(token, "", script, 1, Resources(), LocalOptions(), os.getcwd(), spool)

    def _submitted(self, link: Link, answer: list[str] | Exception) -> None:
        if isinstance(answer, Exception):
            raise JobyardError(str(answer), "Check the limits on processes and open files.")
        self.unsubmitted.discard(link)
        self.books.identify(link, answer[0])
        if worker := ProcessId.parse(answer[0]):
            worker.ring()  # for orders that were sent before its id was known

    def _ended(self, link: Link, report: Report) -> None:
        self.books.lose(link, Outcome(Cause.NODE_LOST, detail=report.reason))
        if link is self._launched:
            self._false_starts = 0 if link.node else self._false_starts + 1
        if self._false_starts >= _MOST_FALSE_STARTS:
            raise JobyardError(
                f"the worker cannot start:\n{tail_of_file(link.spool.out)}",
                f"Check that {sys.executable} can import jobyard.",
            )

    def _unknown(self, link: Link) -> None:
        worker = ProcessId.parse(link.allocation.native_id)
        if worker and link.tokens and link not in self._unreachable:
            self._unreachable.add(link)
            link.allocation.reason = (
                f"its worker is on {worker.host}, and cannot be seen from here; if that machine "
                "is gone for good, use `jobyard cancel --assume-dead`"
            )
            self.books.save(link)
            job = self.books.open[min(link.tokens)].order.job
            self.books.notice(f"Waiting for {job}: {link.allocation.reason}.")


def worker_command(python: str, allocation: str) -> list[str]:
    """-P keeps a project's own `signal.py` or `select.py` from standing in for Python's."""
    return [python, "-P", "-m", "jobyard.worker", allocation]
