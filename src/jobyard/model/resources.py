"""What a job asks for, and what a machine offers."""

from __future__ import annotations

from collections.abc import Mapping
from math import ceil
from typing import Any, Final

from msgspec import Struct, structs

from jobyard.model.units import format_duration, format_size

_GPU_STEPS: Final = 1 << 24  # shares that are multiples of a power of two add up exactly


class Pin(Struct, frozen=True, omit_defaults=True, gc=False):
    """The one node that a job must run on, by its site's name for it."""

    node: str
    resource: tuple[str, str] | None = None  # one of `Node.attributes`, such as its partition
    avoid: tuple[str, ...] = ()  # as the other nodes of a job on several


class Resources(Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """Cores, memory and GPUs are amounts on each of the `nodes`."""

    cores: int = 1
    memory: int = 0  # bytes; 0 when not stated
    gpus: int = 0  # whole devices, which is all that a scheduler can be asked for
    time: float | None = None  # seconds
    named: tuple[tuple[str, int], ...] = ()  # sorted by name
    nodes: int = 1
    tasks: int = 1  # MPI ranks on each node; they share its `cores` evenly
    components: tuple[Resources, ...] = ()  # further parts of a heterogeneous job
    pin: Pin | None = None
    gpu_share: float = 0.0  # of its one GPU, where other jobs may have the rest

    @property
    def gpu_load(self) -> float:
        """How much of its GPUs it takes."""
        return int(self.gpu_share * _GPU_STEPS) / _GPU_STEPS or self.gpus

    def changed(self, values: Mapping[str, Any]) -> Resources:
        """Return these resources with other values.

        `gpus` may be a fraction below 1. A name that is no field is that of a named resource.
        """
        if others := values.keys() - self.__struct_fields__:
            named = dict(self.named) | {name: values[name] for name in others}
            values = {name: value for name, value in values.items() if name not in others}
            values["named"] = tuple(sorted(item for item in named.items() if item[1]))
        if (gpus := values.get("gpus")) is not None:
            values = {**values, "gpus": ceil(gpus), "gpu_share": float(gpus % 1)}
        return structs.replace(self, **values)

    def value_of(self, name: str) -> float:
        """Give a field's value as `changed` takes it; 0 if it is not stated."""
        if name not in self.__struct_fields__:
            return dict(self.named).get(name, 0)
        return (name == "gpus" and self.gpu_share) or getattr(self, name) or 0

    def amounts(self) -> dict[str, int]:
        return {"cores": self.cores, "memory": self.memory, "gpus": self.gpus, **dict(self.named)}

    def __str__(self) -> str:
        amounts = {**self.amounts(), "gpus": self.gpu_load}
        parts = [describe_amount(name, n) for name, n in amounts.items() if n]
        return ", ".join([*parts, format_duration(self.time)] if self.time else parts)


class Bounds(Struct, frozen=True, gc=False):
    """What a site gives a job that states nothing, and the most that it could give it.

    None is unknown, or unlimited.
    """

    default_memory: int | None = None
    default_time: float | None = None
    most_memory: int | None = None
    most_time: float | None = None


def describe_amount(name: str, amount: float) -> str:
    if 0 < amount < 1:
        return f"{amount:.3g} of a GPU"
    if name == "memory":
        return f"{format_size(amount)} of memory"
    if noun := {"cores": "core", "gpus": "GPU"}.get(name):
        return f"{amount} {noun}{'' if amount == 1 else 's'}"
    return f"{amount} of '{name}'"
