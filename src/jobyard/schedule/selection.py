"""Choose which ready jobs start: a greedy knapsack over the heads of one heap a shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from heapq import heapify, heappop, heappush
from typing import Final

from jobyard.schedule.ready import Demand, Entry, ReadyQueue, Shape, withdraw
from jobyard.schedule.task import Task

_PATIENCE: Final = 8  # a wide job goes first after this many narrower starts for each core
_SMALLEST_BACKLOG: Final = 16  # the last jobs are chosen one by one, which keeps the tail short


class _Reservation:
    """When a blocked job can start at the latest, and what it will leave for others then."""

    def __init__(self, task: Task, free: Mapping[str, float], holders: list[Task], now: float):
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
    """Keeps count of resources, and chooses the queued jobs that fit them.

    `free` goes below zero by the jobs that are sent ahead to wait in a worker.
    """

    gpu_resource = "gpus"  # its name in a demand

    def __init__(self, capacity: Mapping[str, int], queue: ReadyQueue | None = None) -> None:
        self.capacity = dict(capacity)
        self.free: dict[str, float] = dict(capacity)
        self.queue = queue or ReadyQueue(self.capacity)
        self.holders: dict[Task, None] = {}
        self.gpus: tuple[str, ...] = ()
        self.shares: frozenset[str] = frozenset()  # the resources that stand for clients' cores
        self.freed = True  # since it last chose
        self._allowed: dict[str, int] = {}
        self._seen = 0

    @property
    def waiting(self) -> int:
        return self.queue.waiting

    @property
    def has_news(self) -> bool:
        return self.freed or self._seen != self.queue.version

    def excess(self, demand: Demand) -> tuple[str, float] | None:
        """The part of a demand that could not be met even with nothing else running."""
        return next((part for part in demand if part[1] > self.capacity.get(part[0], 0)), None)

    def in_use(self, name: str) -> int:
        return self._allowed.get(name, self.capacity.get(name, 0)) - int(self.free.get(name, 0))

    def resize(self, name: str, amount: int) -> None:
        """Allow less than the capacity for now. What exceeds that waits, and is not refused."""
        self.free[name] = amount - self.in_use(name)
        self._allowed[name] = amount
        self.freed = True

    def set_capacity(self, name: str, amount: int) -> None:
        if self.capacity.get(name) != amount:
            self.free[name] = self.free.get(name, 0) + amount - self.capacity.get(name, 0)
            self.capacity[name] = amount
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
        head = self._fair_head if self.shares else Shape.head
        heads = [head(shape, patience) for shape in self.queue.shapes.values()]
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
            fits = all(amount <= self.free.get(name, 0) for name, amount in task.demand)
            gpus: tuple[str, ...] = ()
            if fits and self.gpus and (load := dict(task.demand).get(self.gpu_resource)):
                fits = bool(gpus := self.free_gpus(load))  # what is free may be in pieces
            if fits:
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
            task.began, task.gpus = now, gpus
            self.occupy(task)
            chosen.append((task, shape.width))
            if upcoming and task.unlocks:
                upcoming = max(upcoming, task.unlocks)
            if shape.count:
                heappush(heads, head(shape, patience))
        if len(self.queue.shapes) > 1:
            self._count_passes(chosen)
        self.freed, self._seen = False, self.queue.version
        return [task for task, _ in chosen]

    def free_gpus(self, load: float) -> tuple[str, ...]:
        """Choose the GPUs for a job; none if it does not fit.

        A share goes to the fullest device that has room, which keeps others free for whole jobs.
        """
        room = dict.fromkeys(self.gpus, 1.0)
        for task in self.holders:
            for gpu in room.keys() & task.gpus if task.holder is self and task.gpus else ():
                room[gpu] -= min(task.resources.gpu_load, 1)
        able = sorted((gpu for gpu in room if room[gpu] >= min(load, 1)), key=room.__getitem__)
        return tuple(able[: math.ceil(load)]) if len(able) >= load else ()

    def _fair_head(self, shape: Shape, patience: int) -> Entry:
        """Put first the jobs of the client that has the fewest cores in use."""
        name = shape.key[-1][0]
        return self.in_use(name) if name in self.shares else 0, *shape.head(patience)

    def _backfills(
        self, task: Task, rivals: list[Task], reservations: dict[Task, _Reservation], now: float
    ) -> bool:
        """Whether a job may overtake blocked ones, which it must not delay. If so, count it in."""
        for rival in rivals:
            if rival not in reservations:
                reservations[rival] = _Reservation(rival, self.free, list(self.holders), now)
        if not all(reservations[rival].admits(task, now) for rival in rivals):
            return False
        for rival in rivals:
            reservations[rival].give(task, now)
        return True

    def _may_wait_ahead(self, task: Task, depth: int, upcoming: tuple[int, float]) -> bool:
        """Whether to send a job ahead: not if a better one may become ready before its turn."""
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
            head = shape.first_task()
            shape.passed += sum(
                width < shape.width and task.priority <= head.priority and _compete(task, head)
                for task, width in chosen
            )


def _compete(task: Task, other: Task) -> bool:
    return any(name == rival for name, _ in task.demand for rival, _ in other.demand)


def _expected_end(task: Task) -> float:
    return math.inf if task.estimate is None else task.began + task.estimate
