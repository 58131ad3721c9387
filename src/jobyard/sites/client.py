"""Call a site's scheduler on a thread, and bring the answers back to the event loop."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Final, TypeVar

from jobyard.backends.base import Backend, Ticket
from jobyard.model.records import AllocationKind, FileAccess
from jobyard.sites.allocations import Allocation
from jobyard.sites.context import SiteContext

T = TypeVar("T")

_FIRST_GAP: Final = 5.0
_FIRST_URGENT_GAP: Final = 1.0


class PollTimer:
    """When to ask a scheduler next. However urgent the questions, the gaps grow to the longest."""

    def __init__(self, longest: float) -> None:
        self.longest = longest
        self._last: float | None = None
        self._gap = min(_FIRST_GAP, longest)
        self._urgent_gap = min(_FIRST_URGENT_GAP, longest)

    def start(self, now: float) -> None:
        """Start the timer at the first submission, as there is nothing to learn right after it."""
        self._last = now if self._last is None else self._last

    def is_due(self, now: float, *, urgent: bool) -> bool:
        gap = min(self._gap, self._urgent_gap) if urgent else self._gap
        return self._last is None or now >= self._last + gap

    def asked(self, now: float, *, urgent: bool) -> None:
        if urgent:
            self._urgent_gap = min(self._urgent_gap * 1.5, self.longest)
        else:
            self.hurry()
        self._last, self._gap = now, min(self._gap * 3, self.longest)

    def hurry(self) -> None:
        self._urgent_gap = min(_FIRST_URGENT_GAP, self.longest)


class SiteClient:
    """A site's back end, the thread on which it is called, and the allocations that it has."""

    def __init__(self, name: str, backend: Backend[Any], poll: float, context: SiteContext) -> None:
        self.name = name
        self.backend = backend
        self.context = context
        self.timer = PollTimer(poll)
        self.folder = os.getcwd()  # as the site's commands know it
        self.allocations = [a for a in context.allocations.mine() if a.record.site == name]
        self.unsubmitted: set[Allocation] = set()
        self.unreleased: list[Allocation] = []  # see `AllocationRecord.kept`
        self.pending_calls = 0
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def new_allocation(
        self,
        token: str,
        index: int,
        kind: AllocationKind = AllocationKind.PILOT,
        files: FileAccess = FileAccess.SHARED,
    ) -> Allocation:
        allocation = self.context.allocations.create(self.name, token, index, kind, files)
        self.allocations.append(allocation)
        self.unsubmitted.add(allocation)
        if self.backend.keeps_records:
            allocation.record.kept = True
            self.unreleased.append(allocation)
        return allocation

    def ticket(self, allocation: Allocation) -> Ticket:
        record, spool = allocation.record, os.path.join(self.folder, allocation.spool.folder)
        return Ticket(record.token, record.index, record.native_id, record.submitted, spool)

    def call(self, function: Callable[[], T], then: Callable[[T | Exception], None]) -> None:
        """Run `function` on the site's thread. `then` later gets its result, or what it raised."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="site", daemon=True)
            self._thread.start()
        self.pending_calls += 1
        self._calls.put((function, then))

    def deliver_answers(self) -> None:
        while not self._answers.empty():
            then, answer = self._answers.get()
            self.pending_calls -= 1
            then(answer)

    def close(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            function, then = call
            try:
                answer = function()
            except Exception as error:
                answer = error
            self._answers.put((then, answer))
            self.context.wake()
