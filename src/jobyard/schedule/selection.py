"""Choose which ready jobs start: a greedy knapsack over the heads of one heap a shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from heapq import heapify, heappop, heappush
from typing import Final

from jobyard.schedule.ready import ReadyQueue, withdraw
from jobyard.schedule.task import Demand, Task

_PATIENCE: Final = 8  # a wide job goes first after this many narrower starts for each core
_SMALLEST_BACKLOG: Final = 16  # the last jobs are chosen one by one, which keeps the tail short


class _Reservation:
    """When a blocked job can start at the latest, and what it will leave for others then."""

    def __init__(self, task: Task, free: Mapping[str, int], holders: list[Task], now: float):
        self.spare = {name: free.get(name, 0) - amount for name, amount in task.demand}
        self.start = now
        for holder in sorted(holders, key=_expected_end):
            if min(self.spare.values()) >= 0:
                break
            for name, amount in holder.demand:
                if name in self.spare:
                    self.start = max(self.start, _expected_end(holder))
                    self.spare[name] += amount

    def outlasts(self, task: Task, now: float) -> bool:
        return task.estimate is None or not now + task.estimate <= self.start < math.inf

    def admits(self, task: Task, now: float) -> bool:
        fits = all(amount <= self.spare.get(name, amount) for name, amount in task.demand)
        return fits or not self.outlasts(task, now)

    def give(self, task: Task, now: float) -> None:
        for name, amount in task.demand if self.outlasts(task, now) else ():
            if name in self.spare:
                self.spare[name] -= amount


class Selector:
    """`free` goes below zero by the jobs that are sent ahead to wait in a worker."""

    def __init__(self, capacity: Mapping[str, int], queue: ReadyQueue | None = None) -> None:
        self.capacity = dict(capacity)
        self.free = dict(capacity)
        self.queue = queue or ReadyQueue(self.capacity)
        self.holders: dict[Task, None] = {}
        self.gpus: tuple[str, ...] = ()
        self.freed = True  # since it last chose
        self._allowed: dict[str, int] = {}
        self._seen = 0

    @property
    def waiting(self) -> int:
        return self.queue.waiting

    @property
    def has_news(self) -> bool:
        return self.freed or self._seen != self.queue.version

    def excess(self, demand: Demand) -> tuple[str, int] | None:
        """The part of a demand that could not be met even with nothing else running."""
        return next((part for part in demand if part[1] > self.capacity.get(part[0], 0)), None)

    def in_use(self, name: str) -> int:
        return self._allowed.get(name, self.capacity.get(name, 0)) - self.free.get(name, 0)

    def resize(self, name: str, amount: int) -> None:
        """Allow less than the capacity for now. What exceeds that waits, and is not refused."""
        self.free[name] = amount - self.in_use(name)
        self._allowed[name] = amount
        self.freed = True

    def occupy(self, task: Task) -> None:
        task.holder = self
        self.holders[task] = None
        for name, amount in task.demand:
            self.free[name] = self.free.get(name, 0) - amount

    def vacate(self, task: Task) -> None:
        if task in self.holders:
            del self.holders[task]
            for name, amount in task.demand:
                self.free[name] += amount
            self.freed = True

    def select(
        self, now: float, depth: Callable[[Task], int], allows: Callable[[Task], bool] | None = None
    ) -> list[Task]:
        """Occupy and return the jobs to start. `depth` says how many like a job may wait ahead."""
        if not self.has_news:
            return []
        patience = _PATIENCE * max(2, next(iter(self.capacity.values())))  # cores come first
        heads = [shape.head(patience) for shape in self.queue.shapes.values()]
        heapify(heads)
        chosen: list[tuple[Task, float]] = []
        blocked: list[Task] = []
        reservations: dict[Task, _Reservation] = {}
        upcoming: tuple[int, float] | None = None
        while heads:
            *_, task, shape = heappop(heads)
            if allows and not allows(task):
                continue
            rivals = [other for other in blocked if _compete(task, other)] if blocked else blocked
            if all(amount <= self.free.get(name, 0) for name, amount in task.demand):
                if rivals and not self._backfills(task, rivals, reservations, now):
                    blocked.append(task)
                    continue
            else:
                upcoming = upcoming or self._best_upcoming()
                if rivals or not self._may_wait_ahead(task, depth(task), upcoming):
                    blocked.append(task)
                    continue
            withdraw(task)
            shape.passed = 0
            task.began = now
            self.occupy(task)
            chosen.append((task, shape.width))
            if upcoming and task.unlocks:
                upcoming = max(upcoming, task.unlocks)
            if shape.count:
                heappush(heads, shape.head(patience))
        if len(self.queue.shapes) > 1:
            self._count_passes(chosen)
        self.freed, self._seen = False, self.queue.version
        return [task for task, _ in chosen]

    def free_gpus(self, wanted: int) -> tuple[str, ...]:
        taken = {gpu for task in self.holders if task.holder is self for gpu in task.gpus}
        return tuple([gpu for gpu in self.gpus if gpu not in taken][:wanted])

    def _backfills(
        self, task: Task, rivals: list[Task], reservations: dict[Task, _Reservation], now: float
    ) -> bool:
        """A job may overtake only those that it will not delay."""
        for rival in rivals:
            if rival not in reservations:
                reservations[rival] = _Reservation(rival, self.free, list(self.holders), now)
        if not all(reservations[rival].admits(task, now) for rival in rivals):
            return False
        for rival in rivals:
            reservations[rival].give(task, now)
        return True

    def _may_wait_ahead(self, task: Task, depth: int, upcoming: tuple[int, float]) -> bool:
        """Not if a better job may become ready before its turn."""
        return (
            len(self.holders) < depth
            and self.waiting > _SMALLEST_BACKLOG
            and (task.priority, task.rank) >= upcoming
        )

    def _best_upcoming(self) -> tuple[int, float]:
        unlocked = (holder.unlocks for holder in self.holders if holder.unlocks)
        return max(unlocked, default=(-(1 << 62), 0.0))

    def _count_passes(self, chosen: list[tuple[Task, float]]) -> None:
        for shape in self.queue.shapes.values():
            head = shape.first()[-1]
            shape.passed += sum(
                width < shape.width and task.priority <= head.priority and _compete(task, head)
                for task, width in chosen
            )


def _compete(task: Task, other: Task) -> bool:
    return any(name == rival for name, _ in task.demand for rival, _ in other.demand)


def _expected_end(task: Task) -> float:
    return math.inf if task.estimate is None else task.began + task.estimate
