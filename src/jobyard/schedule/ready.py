"""Ready jobs, in one heap for each shape of demand."""

from __future__ import annotations

import math
from collections.abc import Mapping
from heapq import heappop, heappush
from typing import Any

from jobyard.schedule.task import Demand, Task

# Negated priority, rank, bytes freed, input size and width; then the ticket and the task.
Entry = tuple[Any, ...]


class Shape:
    __slots__ = ("count", "heap", "key", "passed", "queue", "width")

    def __init__(self, queue: ReadyQueue, key: Demand, width: float) -> None:
        self.queue = queue
        self.key = key
        self.width = width  # its largest share of any resource
        self.heap: list[Entry] = []
        self.count = 0
        self.passed = 0  # narrower jobs that have started since one of these did

    def first(self) -> Entry:
        heap = self.heap
        while heap[0][-1].ticket != heap[0][-2]:  # removed since it was added
            heappop(heap)
        return heap[0]

    def head(self, patience: int) -> Entry:
        """The first entry and this shape. Once it has been passed too often, it outranks all."""
        entry = self.first()
        if self.passed >= patience:
            return entry[0], -math.inf, *entry[2:], self
        return *entry, self


class ReadyQueue:
    _tickets = 0  # shared, because a job can move from one queue to another

    def __init__(self, capacity: Mapping[str, int]) -> None:
        self.shapes: dict[Demand, Shape] = {}
        self.waiting = 0
        self.version = 0  # changes when a job that was passed over may now start
        self._capacity = capacity
        self._keys: dict[Demand, Demand] = {}

    def add(self, task: Task, freed: int, input_size: int) -> None:
        if (key := self._keys.get(task.demand)) is None:
            if len(self._keys) > 10_000:
                self._keys.clear()
            key = self._keys[task.demand] = tuple((n, _rounded(a)) for n, a in task.demand)
        if (shape := self.shapes.get(key)) is None:
            width = max(amount / max(1, self._capacity.get(name, 0)) for name, amount in key)
            shape = self.shapes[key] = Shape(self, key, width)
        task.ticket = ReadyQueue._tickets = ReadyQueue._tickets + 1
        task.shape = shape
        order = -task.priority, -task.rank, -freed, -input_size, -shape.width
        heappush(shape.heap, (*order, task.ticket, task))
        shape.count += 1
        self.waiting += 1
        self.version += 1


def withdraw(task: Task) -> None:
    """Take a job out of whichever queue it is in. Its entry is dropped when it reaches the top."""
    if shape := task.shape:
        task.ticket, task.shape = 0, None
        shape.count -= 1
        shape.queue.waiting -= 1
        shape.queue.version += 1
        if not shape.count:
            del shape.queue.shapes[shape.key]


def _rounded(amount: int) -> int:
    """To three bits, so that there are few shapes even where every job has its own size."""
    dropped = max(0, amount.bit_length() - 3)
    return amount >> dropped << dropped
