"""Cancel allocations again and again, until the scheduler says that they have ended."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Final

from jobyard.model.outcome import Cause, Outcome
from jobyard.sites.allocations import Allocation
from jobyard.sites.batch_client import BatchClient

_LONGEST_GAP: Final = 15.0


class Canceller:
    def __init__(self, client: BatchClient) -> None:
        self._client = client
        self._events = client.context.events
        self._due = {one: 0.0 for one in client.allocations if one.record.cancelling}
        # A job gets its grace before a second request, which some schedulers take for KILL.
        self._gap = max(client.job_settings.grace + 1, min(client.timer.longest, _LONGEST_GAP))

    def cancel(self, allocation: Allocation, cause: Cause | None = None, reason: str = "") -> None:
        """Store that an allocation is to end, so that a later controller goes on with it.

        With a `cause`, its jobs end of that, and not of the cancellation.
        """
        record = allocation.record
        if cause:
            record.cause, record.reason = cause, reason
        record.cancelling = True
        self._client.context.allocations.save(allocation)
        self._due[allocation] = 0.0

    def cancel_unstarted(self, allocations: Iterable[Allocation]) -> None:
        """Cancel only those that have not started, which taking their claim proves."""
        if named := {one.name: one for one in allocations}:
            fence = partial(self._client.staging.fence, list(named))
            self._client.call(fence, partial(self._fenced, named))

    def take_back(self, allocations: Iterable[Allocation]) -> None:
        """Have the jobs of these waiting allocations placed again."""
        waiting = [one for one in allocations if one.is_waiting]
        self.cancel_unstarted(one for one in waiting if not one.is_carried)
        for allocation in waiting:
            if allocation.is_carried:  # its claim is out of reach
                self.cancel(allocation, Cause.NODE_LOST, "it was moved")

    def send(self) -> None:
        client, now = self._client, time.monotonic()
        self._due = {one: due for one, due in self._due.items() if not one.is_over}
        chosen = [one for one, due in self._due.items() if due <= now and one.record.native_id]
        if not chosen:
            return
        if not all(self._due[one] for one in chosen):
            client.timer.hurry()
        self._due.update(dict.fromkeys(chosen, now + self._gap))
        cancel = partial(client.backend.cancel, list(map(client.ticket, chosen)))
        client.call(cancel, partial(self._cancelled, chosen))

    def _cancelled(self, allocations: list[Allocation], error: Exception | None) -> None:
        if error:
            self._client.report_error(error)
            return
        for allocation in allocations:
            if not allocation.attempts and not allocation.is_over:  # it needs no more watching
                self._events.ended(allocation, Outcome(Cause.CANCELLED))

    def _fenced(self, named: Mapping[str, Allocation], void: set[str] | Exception) -> None:
        """Give back the jobs of the allocations that had not started, and cancel those."""
        if isinstance(void, Exception):
            self._client.report_error(void)
            return
        for allocation in (named[name] for name in void if not named[name].is_over):
            for token in list(allocation.attempts):
                self._events.give_back(token)
            self.cancel(allocation)
