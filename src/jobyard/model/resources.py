"""What a job asks for, and what a machine offers."""

from __future__ import annotations

from msgspec import Struct

from jobyard.model.units import format_duration, format_size


class Pin(Struct, frozen=True, omit_defaults=True, gc=False):
    """The one node that a job must run on, by its site's name for it."""

    node: str
    resource: tuple[str, str] | None = None  # one of `Node.attributes`, such as its partition


class Resources(Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """Cores, memory and GPUs are amounts on each of the `nodes`."""

    cores: int = 1
    memory: int = 0  # bytes; 0 when not stated
    gpus: int = 0
    time: float | None = None  # seconds
    named: tuple[tuple[str, int], ...] = ()  # sorted by name
    nodes: int = 1
    tasks: int = 1  # MPI ranks on each node; they share its `cores` evenly
    components: tuple[Resources, ...] = ()  # further parts of a heterogeneous job
    pin: Pin | None = None

    def amounts(self) -> dict[str, int]:
        return {"cores": self.cores, "memory": self.memory, "gpus": self.gpus, **dict(self.named)}

    def __str__(self) -> str:
        parts = [describe_amount(name, n) for name, n in self.amounts().items() if n]
        return ", ".join([*parts, format_duration(self.time)] if self.time else parts)


def describe_amount(name: str, amount: int) -> str:
    if name == "memory":
        return f"{format_size(amount)} of memory"
    if noun := {"cores": "core", "gpus": "GPU"}.get(name):
        return f"{amount} {noun}{'' if amount == 1 else 's'}"
    return f"{amount} of '{name}'"
