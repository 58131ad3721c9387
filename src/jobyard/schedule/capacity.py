"""What a run may use at once."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct

from jobyard.model.job import LOCAL
from jobyard.model.resources import Resources, describe_amount
from jobyard.schedule.ready import Demand


class Capacity(Struct):
    """A run's resources. Cores, memory and GPUs are this machine's; named ones span all sites."""

    cores: int = 1
    memory: int = 0
    gpus: tuple[str, ...] = ()
    named: Mapping[str, int] = {}
    places: Mapping[str, int] = {}  # how many jobs each other site may have
    lent_cores: int = 0  # that a job holds while it waits for this run, and so count twice

    def amounts(self) -> dict[str, int]:
        local = {"cores": self.cores, "memory": self.memory, "gpus": len(self.gpus)}
        return {**local, **self.named, **{place_on(s): most for s, most in self.places.items()}}

    @staticmethod
    @lru_cache(maxsize=1024)
    def demand(site: str, resources: Resources) -> Demand:
        if site != LOCAL:
            return (place_on(site), 1), *resources.named
        amounts = {**resources.amounts(), "gpus": resources.gpu_load}
        return tuple((name, amount) for name, amount in amounts.items() if amount)

    def shortage(self, name: str, amount: float) -> str:
        have = describe_amount(name, self.amounts().get(name, 0))
        return f"needs {describe_amount(name, amount)}, but the run has {have}"


def place_on(site: str) -> str:
    return f"places on {site}"
