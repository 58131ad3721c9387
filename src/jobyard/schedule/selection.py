"""Choose which ready jobs start: a greedy knapsack over the heads of one heap a shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from heapq import heapify, heappop, heappush
from typing import Any, Final

from jobyard.schedule.task import Demand, Task

_PATIENCE: Final = 8  # a wide job goes first after this many narrower starts for each core
_SMALLEST_BACKLOG: Final = 16  # the last jobs are chosen one by one, which keeps the tail short

# Negated priority, rank, bytes freed, input size and width; then the ticket and the task.
_Entry = tuple[Any, ...]


class _Shape:
    __slots__ = ("heap", "passed", "width")

    def __init__(self, width: float) -> None:
        self.heap: list[_Entry] = []
        self.width = width  # its largest share of any resource
        self.passed = 0  # narrower jobs that have started since one of these did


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

    def __init__(self, capacity: Mapping[str, int]) -> None:
        self.capacity = dict(capacity)
        self.free = dict(capacity)
        self.holders: dict[Task, None] = {}
        self.waiting = 0
        self._shapes: dict[Demand, _Shape] = {}
        self._shape_keys: dict[Demand, Demand] = {}
        self._tickets = 0
        self._changed = False

    def excess(self, demand: Demand) -> tuple[str, int] | None:
        """The part of a demand that could not be met even with nothing else running."""
        return next((part for part in demand if part[1] > self.capacity.get(part[0], 0)), None)

    def resize(self, name: str, amount: int) -> None:
        self.free[name] = self.free.get(name, 0) + amount - self.capacity.get(name, 0)
        self.capacity[name] = amount
        self._changed = True

    def add(self, task: Task, freed: int, input_size: int) -> None:
        if (key := self._shape_keys.get(task.demand)) is None:
            if len(self._shape_keys) > 10_000:
                self._shape_keys.clear()
            key = self._shape_keys[task.demand] = tuple((n, _rounded(a)) for n, a in task.demand)
        if (shape := self._shapes.get(key)) is None:
            width = max(amount / max(1, self.capacity.get(name, 0)) for name, amount in key)
            shape = self._shapes[key] = _Shape(width)
        task.ticket = self._tickets = self._tickets + 1
        order = -task.priority, -task.rank, -freed, -input_size, -shape.width
        heappush(shape.heap, (*order, task.ticket, task))
        self.waiting += 1
        self._changed = True

    def remove(self, task: Task) -> None:
        if task.ticket:
            task.ticket = 0  # its entry is dropped when it reaches the top
            self.waiting -= 1
            self._changed = True

    def occupy(self, task: Task) -> None:
        self.holders[task] = None
        for name, amount in task.demand:
            self.free[name] = self.free.get(name, 0) - amount

    def vacate(self, task: Task) -> None:
        if task in self.holders:
            del self.holders[task]
            for name, amount in task.demand:
                self.free[name] += amount
            self._changed = True

    def select(self, now: float, depth: Callable[[Task], int]) -> list[Task]:
        """Occupy and return the jobs to start. `depth` says how many like a job may wait ahead."""
        if not self._changed:
            return []
        self._changed = False
        heads = [head for key in list(self._shapes) if (head := self._head(key))]
        heapify(heads)
        chosen: list[tuple[Task, float]] = []
        blocked: list[Task] = []
        reservations: dict[Task, _Reservation] = {}
        upcoming: tuple[int, float] | None = None
        while heads:
            *_, task, key = heappop(heads)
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
            shape = self._shapes[key]
            heappop(shape.heap)
            shape.passed = task.ticket = 0
            self.waiting -= 1
            task.began = now
            self.occupy(task)
            chosen.append((task, shape.width))
            if upcoming and task.unlocks:
                upcoming = max(upcoming, task.unlocks)
            if head := self._head(key):
                heappush(heads, head)
        if len(self._shapes) > 1:
            self._count_passes(chosen)
        return [task for task, _ in chosen]

    def _head(self, key: Demand) -> _Entry | None:
        shape = self._shapes[key]
        heap = shape.heap
        while heap and heap[0][-1].ticket != heap[0][-2]:
            heappop(heap)
        if not heap:
            del self._shapes[key]
            return None
        if shape.passed and shape.passed >= _PATIENCE * max(2, self.capacity.get("cores", 0)):
            return heap[0][0], -math.inf, *heap[0][2:], key
        return *heap[0], key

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
        for shape in self._shapes.values():
            head = shape.heap[0][-1]
            shape.passed += sum(
                width < shape.width and task.priority <= head.priority and _compete(task, head)
                for task, width in chosen
            )


def _compete(task: Task, other: Task) -> bool:
    return any(name == rival for name, _ in task.demand for rival, _ in other.demand)


def _expected_end(task: Task) -> float:
    return math.inf if task.estimate is None else task.began + task.estimate


def _rounded(amount: int) -> int:
    """To three bits, so that there are few shapes even where every job has its own size."""
    dropped = max(0, amount.bit_length() - 3)
    return amount >> dropped << dropped
