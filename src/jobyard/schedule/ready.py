"""Ready jobs, in one heap for each shape of demand."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from heapq import heappop, heappush, nsmallest
from typing import Any, Protocol

Demand = tuple[tuple[str, float], ...]  # whole numbers, except for a share of a GPU
# Negated priority, rank, bytes freed, input size and width; then the ticket and the task.
Entry = tuple[Any, ...]


class Queueable(Protocol):
    """What a queue reads and writes of a `Task`."""

    client: str
    demand: Demand
    priority: int
    rank: float
    ticket: int
    shape: Shape | None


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

    def first_task(self) -> Any:
        return self.first()[-1]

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
        self.for_clients = 0  # of those
        self.version = 0  # changes when a job that was passed over may now start
        self._capacity = capacity
        self._keys: dict[Demand, Demand] = {}

    def add(self, task: Queueable, freed: int, input_size: int) -> None:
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
        self.for_clients += bool(task.client)
        self.version += 1

    def tasks(self) -> Iterator[Any]:
        entries = (entry for shape in self.shapes.values() for entry in shape.heap)
        return (entry[-1] for entry in entries if entry[-1].ticket == entry[-2])

    def first_tasks(self, most: int) -> list[Any]:
        """The jobs that come first. `most` must be small: they are in a heap's top `most` rows."""
        tops = (entry for shape in self.shapes.values() for entry in shape.heap[: 1 << most])
        waiting = (entry for entry in tops if entry[-1].ticket == entry[-2])
        return [entry[-1] for entry in nsmallest(most, waiting)]


def withdraw(task: Queueable) -> None:
    """Take a job out of whichever queue it is in. Its entry is dropped when it reaches the top."""
    if shape := task.shape:
        task.ticket, task.shape = 0, None
        shape.count -= 1
        shape.queue.waiting -= 1
        shape.queue.for_clients -= bool(task.client)
        shape.queue.version += 1
        if not shape.count:
            del shape.queue.shapes[shape.key]


def _rounded(amount: float) -> float:
    """To three bits, so that there are few shapes even where every job has its own size."""
    step: float = 2 ** (math.frexp(amount)[1] - 3)
    return amount if 1 <= amount < 8 else amount // step * step
