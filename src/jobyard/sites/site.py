"""What every site does: take orders, and watch its allocations until each is known to be over."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import partial

from msgspec import Struct

from jobyard.backends.base import Phase, Report, Ticket
from jobyard.model import messages
from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.resources import Resources
from jobyard.schedule.exit_policy import Verdict
from jobyard.schedule.task import Task
from jobyard.sites.allocations import Allocation
from jobyard.sites.client import SiteClient
from jobyard.system.claim import fence


class Answers(Struct):
    """The results of one poll, by the allocation's name."""

    found: dict[str, str] = {}  # the native ids of those that had none
    reports: dict[str, Report] = {}
    ended: set[str] = set()  # of those with a report
    void: set[str] = set()  # of those with none: no worker has started, and none can now


class Site(ABC):
    """A place where jobs run.

    The event loop calls `collect`, `watch_nodes`, `place`, `size_pilots` and `send`, in turn.
    """

    def __init__(self, client: SiteClient) -> None:
        self.name = client.name
        self._client = client
        self._context = client.context
        self._events = client.context.events
        self._is_polling = False
        self._was_polled = False

    @property
    def is_caught_up(self) -> bool:
        """Whether the back end has been asked about what an earlier run has left there."""
        return self._was_polled or not self._has_submitted

    def collect(self) -> None:
        """Take in the back end's answers and the workers' journals, and ask again if it is time."""
        client = self._client
        client.deliver_answers()
        self._read_journals()
        client.allocations = [one for one in client.allocations if not one.is_over]
        if not self._is_polling and self._has_submitted:
            urgent = self._has_urgent_question()
            if client.timer.is_due(time.monotonic(), urgent=urgent):
                self._poll(urgent)

    def judge_node(self, task: Task, node: str, outcome: Outcome, verdict: Verdict) -> Verdict:
        """Learn about the node from an attempt. Returns `verdict`, unless the node is to blame."""
        return verdict

    def watch_nodes(self) -> None:  # noqa: B027
        """Keep the next jobs off the nodes that the last endings have shown to be bad."""

    def copies_files(self, task: Task) -> bool:
        """Whether the job will run on a node that shares no files with us."""
        return False

    @abstractmethod
    def place(self, task: Task, orders: list[Order], resources: Resources) -> Allocation:
        """Choose the allocation for one job, or for several that share it. Nothing is sent yet.

        `task` is any of the jobs, and `resources` what they need in all.
        """

    def size_pilots(self) -> None:  # noqa: B027
        """Ask for pilots, or give some up, in the light of the work that is still ready."""

    @abstractmethod
    def send(self) -> None:
        """Hand out what has been placed, which the store now knows of."""

    def stop(self, allocation: Allocation, token: int, *, at_once: bool = False) -> None:
        allocation.inbox.add(messages.Stop([token], at_once))

    def discard(self, path: str) -> None:  # noqa: B027
        """Delete the site's copy of a temporary file that has been deleted here."""

    @abstractmethod
    def take_back(self) -> None:
        """Take back what has not started. The jobs of clients are then placed again."""

    @property
    def is_leaving(self) -> bool:
        """Whether it is worth waiting a moment longer before the controller exits."""
        return any(a.is_ours and not a.attempts and not a.is_over for a in self._client.allocations)

    def close(self) -> None:
        self._client.close()

    # Polling

    @property
    def _has_submitted(self) -> bool:
        """Whether there is any allocation to ask the back end about."""
        return not self._client.unsubmitted.issuperset(self._client.allocations)

    def _read_journals(self) -> None:
        for allocation in self._client.allocations:
            self._events.read_journal(allocation)

    def _has_urgent_question(self) -> bool:
        return False

    def _poll(self, urgent: bool) -> None:
        client = self._client
        asked = [one for one in client.allocations if one not in client.unsubmitted]
        tickets = {one.name: client.ticket(one) for one in asked}
        self._is_polling = True
        client.call(self._question(asked, tickets), partial(self._polled, asked, urgent))

    def _question(
        self, asked: list[Allocation], tickets: Mapping[str, Ticket]
    ) -> Callable[[], Answers]:
        return partial(self._ask, tickets)

    def _ask(self, tickets: Mapping[str, Ticket]) -> Answers:
        """Ask the back end about these allocations. Runs on the site's thread."""
        backend = self._client.backend
        answers, known = Answers(), {name: t for name, t in tickets.items() if t.native_id}
        nameless = {name: ticket for name, ticket in tickets.items() if name not in known}
        found = {
            token: backend.find(token, ticket.submitted, ticket.spool)
            for token, ticket in {ticket.token: ticket for ticket in nameless.values()}.items()
        }
        for name, ticket in nameless.items():
            if native_id := found[ticket.token].get(ticket.index):
                answers.found[name] = native_id
        # These may yet turn up in the queue, but then they will find their claim taken.
        answers.void = self._fence(nameless.keys() - answers.found.keys())
        reports = backend.poll(list(known.values())) if known else {}
        answers.reports = {name: reports[one] for name, one in known.items() if one in reports}
        answers.ended = {name for name, r in answers.reports.items() if r.phase is Phase.ENDED}
        return answers

    def _fence(self, names: Collection[str]) -> set[str]:
        return set(filter(fence, names))

    def _polled(self, asked: list[Allocation], urgent: bool, answers: Answers | Exception) -> None:
        self._is_polling, self._was_polled = False, True
        self._client.timer.asked(time.monotonic(), urgent=urgent)
        self._answered(answers if isinstance(answers, Exception) else None)
        if isinstance(answers, Exception):
            return
        for allocation in asked:
            name = allocation.name
            if allocation.is_over:
                continue
            if name in answers.found:
                self._events.identified(allocation, answers.found[name])
            elif name in answers.ended:
                self._events.read_journal(allocation)
                if not allocation.journal.is_blocked:  # or a receipt may still be on its way
                    self._ended(allocation, answers.reports[name])
                    self._events.report_damage(allocation)
            elif name in answers.reports:
                self._reported(allocation, answers.reports[name])
            elif name in answers.void:
                self._events.ended(allocation, Outcome(Cause.NODE_LOST))
            else:
                self._unknown(allocation)

    def _answered(self, error: Exception | None) -> None:
        if error:
            raise error

    def _reported(self, allocation: Allocation, report: Report) -> None:  # noqa: B027
        """Take in a report on an allocation that has not ended."""

    @abstractmethod
    def _ended(self, allocation: Allocation, report: Report) -> None: ...

    @abstractmethod
    def _unknown(self, allocation: Allocation) -> None:
        """Explain an allocation that got no answer. Silence proves nothing, so it stays open."""
