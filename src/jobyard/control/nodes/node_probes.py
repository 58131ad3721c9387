"""Try a suspect node again, with one of the run's own jobs of the kind that failed there."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Final

from msgspec import structs

from jobyard.backends.base import Busy, Refused
from jobyard.control.link import Link
from jobyard.model.messages import Order
from jobyard.model.records import Attempt
from jobyard.model.resources import Pin
from jobyard.schedule.health import Health
from jobyard.schedule.task import Task

if TYPE_CHECKING:
    from jobyard.control.sites.batch_site import BatchSite

_SHORTEST_WAIT: Final = 60.0  # seconds for a probe to start, once no other job waits
_LONGEST_WAIT: Final = 3600.0
_SEARCH_GAP: Final = 5.0
_FULL_HOST_PAUSE: Final = 2.0


class Probes:
    def __init__(self, site: BatchSite, health: Health) -> None:
        self._site = site
        self._books = site.books
        self._health = health
        self._wanted: list[str] = []  # nodes that wait for a job to be tried with
        self._out: dict[str, int] = {}  # the attempt's token, by node
        self._postponed: dict[str, float] = {}  # until when, after a probe that told nothing
        self._next_search = 0.0

    def tend(self) -> None:
        now = time.time()
        for node, token in list(self._out.items()):
            if (attempt := self._books.open.get(token)) is None:
                del self._out[node]
                self._postponed[node] = now + self._health.pause
            elif self._holds_up_the_run(attempt, now):
                self._site.take_back([self._books.links[attempt.allocation]])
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

    def gives_way(self, links: list[Link], answer: object) -> bool:
        """Whether pinned jobs that were turned away just wait, and let the others go on."""
        tasks = [task for link in links for task in self._books.tasks_of(link)]
        if any(task.record.token in self._out.values() for task in tasks):
            return isinstance(answer, Busy | Refused)
        if not isinstance(answer, Busy) or self._site.backend.has_queue:
            return False
        for task in tasks:
            task.record.not_before = time.time() + _FULL_HOST_PAUSE
        return True

    def _node_for(self, task: Task) -> str | None:
        asked, rule = task.resources, task.job.rule
        if task.avoid or task.stray or asked.pin or asked.nodes > 1 or asked.components:
            return None
        if rule.group:
            return None
        cases = self._health.cases
        return next(
            (n for n in self._wanted if n in cases and cases[n].answered_by(rule.name)), None
        )

    def _free_a_job(self) -> None:
        """The jobs that could serve may all be meant for pilots, or be in the queue already."""
        pool = self._site.fleet.pool
        for shape in pool.queue.shapes.values():
            if self._node_for(task := shape.first()[-1]):
                pool.spurned = task
                return
        for link in reversed(self._waiting()):
            if any(map(self._node_for, self._books.tasks_of(link))):
                self._site.take_back([link])
                return

    def _holds_up_the_run(self, attempt: Attempt, now: float) -> bool:
        waited = now - self._books.links[attempt.allocation].allocation.submitted
        if attempt.started or waited < _SHORTEST_WAIT:
            return False
        others = len(self._waiting()) > len(self._out) or self._site.fleet.pool.queue.waiting
        return not others or waited > _LONGEST_WAIT

    def _waiting(self) -> list[Link]:
        return [link for link in self._site.links if link.allocation.direct and link.is_waiting]
