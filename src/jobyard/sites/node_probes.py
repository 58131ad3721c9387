"""Try a suspect node again, with one of the run's own jobs of the kind that failed there."""

from __future__ import annotations

import time
from typing import Final

from msgspec import structs

from jobyard.backends.base import Busy, Refused
from jobyard.model.order import Order
from jobyard.model.resources import Pin
from jobyard.schedule.health import NodeHealth
from jobyard.schedule.pilots import PilotPool
from jobyard.schedule.task import Task
from jobyard.sites.allocations import Allocation
from jobyard.sites.batch_client import BatchClient
from jobyard.sites.canceller import Canceller

_SHORTEST_WAIT: Final = 60.0  # seconds for a probe to start, once no other job waits
_LONGEST_WAIT: Final = 3600.0
_SEARCH_GAP: Final = 5.0
_FULL_HOST_PAUSE: Final = 2.0


class NodeProbes:
    def __init__(
        self, client: BatchClient, pool: PilotPool, canceller: Canceller, health: NodeHealth
    ) -> None:
        self._pool = pool
        self._canceller = canceller
        self._client = client
        self._context = client.context
        self._health = health
        self._wanted: list[str] = []  # nodes that wait for a job to be tried with
        self._out: dict[str, int] = {}  # the attempt's token, by node
        self._postponed: dict[str, float] = {}  # until when, after a probe that told nothing
        self._next_search = 0.0

    def review(self) -> None:
        """Follow the probes under way, and look for jobs for the nodes that are due a probe."""
        now = time.time()
        for node, token in list(self._out.items()):
            holders = (one for one in self._context.allocations.values() if token in one.attempts)
            if (allocation := next(holders, None)) is None:
                del self._out[node]
                self._postponed[node] = now + self._health.pause
            elif self._holds_up_the_run(allocation, now):
                self._canceller.take_back([allocation])
        due = self._health.due_for_probe(now)
        self._wanted = [n for n in due if n not in self._out and self._postponed.get(n, 0) <= now]
        if self._wanted and now >= self._next_search:
            self._next_search = now + _SEARCH_GAP
            self._free_a_job()

    def pin(self, task: Task, order: Order) -> None:
        """Make this attempt a probe, if a node waits for one like it."""
        if self._wanted and (node := self._node_for(task)):
            self._wanted.remove(node)
            self._out[node] = order.token
            order.resources = structs.replace(order.resources, pin=Pin(node))

    def postpone_pinned(self, allocations: list[Allocation], answer: object) -> bool:
        """Postpone pinned jobs that were turned away. True if the others may simply go on."""
        tasks = [task for one in allocations for task in self._context.events.tasks_of(one)]
        if any(task.record.token in self._out.values() for task in tasks):
            return isinstance(answer, Busy | Refused)
        if not isinstance(answer, Busy) or self._client.backend.has_queue:
            return False
        for task in tasks:
            self._context.scheduler.postpone(task, time.time() + _FULL_HOST_PAUSE)
        return True

    def _node_for(self, task: Task) -> str | None:
        asked, rule = task.resources, task.job.rule
        if task.avoid or task.is_orphan or asked.pin or asked.nodes > 1 or asked.components:
            return None
        if rule.group:
            return None
        histories = self._health.histories
        return next(
            (n for n in self._wanted if n in histories and histories[n].refuted_by(rule.name)), None
        )

    def _free_a_job(self) -> None:
        """Take a job that could serve as a probe away from the pilots, or out of the queue."""
        pool = self._pool
        for shape in pool.queue.shapes.values():
            if self._node_for(task := shape.first_task()):
                pool.probe_job = task
                return
        for allocation in reversed(self._waiting()):
            if any(map(self._node_for, self._context.events.tasks_of(allocation))):
                self._canceller.take_back([allocation])
                return

    def _holds_up_the_run(self, allocation: Allocation, now: float) -> bool:
        waited = now - allocation.record.submitted
        if any(one.started for one in allocation.attempts.values()) or waited < _SHORTEST_WAIT:
            return False
        others = len(self._waiting()) > len(self._out) or self._pool.queue.waiting
        return not others or waited > _LONGEST_WAIT

    def _waiting(self) -> list[Allocation]:
        return [one for one in self._client.allocations if one.is_for_one_job and one.is_waiting]
