"""Run jobs through one worker on this machine."""

from __future__ import annotations

import sys
from functools import partial
from typing import Final

from msgspec import structs

from jobyard.backends.base import Report
from jobyard.backends.local import LocalBackend, LocalOptions, worker_submission
from jobyard.backends.transport import LocalTransport
from jobyard.model import messages
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL
from jobyard.model.messages import WorkerSettings
from jobyard.model.order import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.resources import Resources
from jobyard.schedule.task import Task
from jobyard.sites.allocations import Allocation
from jobyard.sites.client import SiteClient
from jobyard.sites.context import SiteContext
from jobyard.sites.site import Site
from jobyard.store.logs import tail_of_file
from jobyard.system.process_id import ProcessId

_POLL: Final = 0.25
_MOST_FALSE_STARTS: Final = 3


class LocalSite(Site):
    """The site that is this machine.

    An earlier run's worker only finishes what it has, since new jobs must get today's environment.
    """

    def __init__(self, context: SiteContext) -> None:
        backend = LocalBackend(LocalOptions(), LocalTransport())
        super().__init__(SiteClient(LOCAL, backend, _POLL, context))
        backend.check()
        self._worker: Allocation | None = None
        self._settings_sent: WorkerSettings | None = None
        self._orders: list[Order] = []
        self._launched: Allocation | None = None
        self._false_starts = 0
        self._unreachable: set[Allocation] = set()
        for allocation in self._client.allocations:
            allocation.inbox.add(context.worker_settings, messages.Close())

    def place(self, task: Task, orders: list[Order], resources: Resources) -> Allocation:
        if self._worker is None or self._worker.is_over:
            self._worker = self._client.new_allocation(self._context.allocations.new_token(), 0)
            self._settings_sent = None
            self._orders.clear()
        self._orders += orders
        return self._worker

    def send(self) -> None:
        client = self._client
        self._queue_orders()
        for allocation in client.allocations:
            allocation.send()
        for allocation in client.unsubmitted - {self._launched}:
            self._launched = allocation
            submit = partial(client.backend.submit, worker_submission(allocation.name))
            client.call(submit, partial(self._submitted, allocation))

    def stop(self, allocation: Allocation, token: int, *, at_once: bool = False) -> None:
        self._queue_orders()
        super().stop(allocation, token, at_once=at_once)

    def take_back(self) -> None:
        if self._worker:
            self._queue_orders()
            self._worker.inbox.add(messages.Close())
            self._worker = None

    def _queue_orders(self) -> None:
        if not self._orders or not (worker := self._worker):
            return
        capacity = self._context.scheduler.capacity
        others = (one for one in self._client.allocations if one is not worker)
        inherited = [order.resources for one in others for order in one.orders]
        settings = structs.replace(
            self._context.worker_settings,
            cores=max(1, capacity.cores - sum(one.cores for one in inherited)),
            memory=max(1, capacity.memory - sum(one.memory for one in inherited)),
        )
        if settings != self._settings_sent:
            self._settings_sent = settings
            worker.inbox.add(settings)
        lease = self._context.store.lease_number
        worker.inbox.add(messages.Orders(self._orders, worker.journal.offset, lease=lease))
        self._orders = []

    def _submitted(self, allocation: Allocation, answer: list[str] | Exception) -> None:
        if isinstance(answer, Exception):
            raise JobyardError(str(answer), "Check the limits `ulimit -u` and `ulimit -n`.")
        self._client.unsubmitted.discard(allocation)
        self._events.identified(allocation, answer[0])
        allocation.wake()  # for orders that were sent before its id was known

    def _ended(self, allocation: Allocation, report: Report) -> None:
        self._events.ended(allocation, Outcome(Cause.NODE_LOST, detail=report.reason))
        if allocation is self._launched:
            self._false_starts = 0 if allocation.node else self._false_starts + 1
        if self._false_starts >= _MOST_FALSE_STARTS:
            raise JobyardError(
                f"the worker cannot start:\n{tail_of_file(allocation.spool.out)}",
                f"Check that {sys.executable} can import jobyard.",
            )

    def _unknown(self, allocation: Allocation) -> None:
        record = allocation.record
        worker = ProcessId.parse(record.native_id)
        if worker and allocation.attempts and allocation not in self._unreachable:
            self._unreachable.add(allocation)
            record.reason = (
                f"its worker is on {worker.host}, and cannot be seen from here; if that machine "
                "is gone for good, use `jobyard cancel --assume-dead`"
            )
            self._context.allocations.save(allocation)
            self._context.notice(f"Waiting for {allocation.orders[0].job}: {record.reason}.")
