"""Share this machine between the controller's own run and its clients."""

from __future__ import annotations

from typing import Final

from msgspec import structs

from jobyard.schedule.capacity import Capacity
from jobyard.schedule.ready import Demand, withdraw
from jobyard.schedule.selection import Selector
from jobyard.schedule.task import Task

_OWN: Final = ""  # the `client` of the tasks of the controller's own run
_CORES_OF: Final = "cores of "


class Shares:
    """Each may use the cores that it offers, and together no more than the machine has."""

    def __init__(self, capacity: Capacity, selector: Selector) -> None:
        self._capacity = capacity
        self._selector = selector
        self._offers = {_OWN: structs.replace(capacity)}
        self._machine = 0  # its cores

    @property
    def has_clients(self) -> bool:
        return len(self._offers) > 1

    def add(self, client: str, offer: Capacity, machine_cores: int) -> list[Task]:
        """Take in a client's offer. Returns the ready jobs that can no longer fit."""
        self._machine = machine_cores
        if offer.cores or client not in self._offers:
            self._offers[client] = offer
        for name, amount in offer.named.items():
            if amount > self._selector.capacity.get(name, 0):
                self._capacity.named = {**self._capacity.named, name: amount}
                self._selector.set_capacity(name, amount)
        return self._divide()

    def remove(self, client: str) -> list[Task]:
        del self._offers[client]
        return self._divide()

    def limited(self, client: str, demand: Demand) -> Demand:
        """Add to a demand for cores here that they count against the client's share."""
        plain = tuple([part for part in demand if not part[0].startswith(_CORES_OF)])
        cores, name = dict(plain).get("cores"), cores_of(client)
        return (*plain, (name, cores)) if cores and name in self._selector.shares else plain

    def _divide(self) -> list[Task]:
        capacity, selector = self._capacity, self._selector
        offers = {name: offer for name, offer in self._offers.items() if offer.cores}
        if not offers:
            return []
        before = dict(selector.capacity), selector.shares
        cores = [offer.cores for offer in offers.values()]
        lent = sum(offer.lent_cores for offer in offers.values())
        capacity.cores = min(sum(cores), max(self._machine, *cores) + lent)
        capacity.memory = max(offer.memory for offer in offers.values())
        gpus = (gpu for offer in offers.values() for gpu in offer.gpus)
        selector.gpus = capacity.gpus = tuple(dict.fromkeys(gpus))
        limits = {cores_of(name): offer.cores for name, offer in offers.items() if len(offers) > 1}
        local = {"cores": capacity.cores, "memory": capacity.memory, "gpus": len(capacity.gpus)}
        for name, amount in (local | limits).items():
            selector.set_capacity(name, amount)
        selector.shares = frozenset(limits)
        if before == (selector.capacity, selector.shares):
            return []
        for task in [task for task in selector.holders if task.holder is selector]:
            selector.vacate(task)
            task.demand = self.limited(task.client, task.demand)
            selector.occupy(task)
        ready: list[Task] = sorted(selector.queue.tasks(), key=lambda task: task.ticket)
        for task in ready:
            withdraw(task)
            task.demand = self.limited(task.client, task.demand)
            selector.queue.add(task, 0, task.input_size or 0)
        return [task for task in ready if selector.excess(task.demand)]


def cores_of(client: str) -> str:
    return _CORES_OF + (client or "the first run")
