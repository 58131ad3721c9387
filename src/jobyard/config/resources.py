"""Resources as users write them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Final

from jobyard.model.errors import JobyardError, suggest
from jobyard.model.resources import Resources
from jobyard.model.units import MIB, parse_duration, parse_size

_SMALLEST_SHARE: Final = 0.001


def whole_number(value: object, least: int = 0) -> int:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 19:
        value = int(value.strip())
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value < 1 << 62:  # type: ignore[operator]
        raise JobyardError(f"{value!r} is not a whole number of {least} or more", "Give one.")
    return int(value.__index__())


def time_limit(value: object) -> float:
    if not (seconds := parse_duration(value)):
        raise JobyardError("a time limit cannot be zero", "Leave it out to have no limit.")
    return seconds


def memory_size(value: object) -> int:
    size = parse_size(value)
    if 0 < size < MIB and str(value).strip().replace(".", "").isdecimal():
        raise JobyardError(f"{value} is a number of bytes", f"Give a unit, as in {value}M.")
    return size


def _gpus(value: object) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if _SMALLEST_SHARE <= (share := float(value)) < 1:  # type: ignore[arg-type]
            return share
    try:
        return whole_number(value)
    except JobyardError:
        remedy = f"Give a whole number, or a fraction of one GPU from {_SMALLEST_SHARE} to 1."
        raise JobyardError(f"{value!r} is not a number of GPUs", remedy) from None


def _components(value: object) -> tuple[Resources, ...]:
    fields = "cores", "memory", "gpus", "nodes", "tasks"
    if not isinstance(value, list | tuple) or not all(isinstance(v, Mapping) for v in value):
        raise JobyardError("they must be a list of dicts", 'Write it like [{"cores": 4}].')
    for name in {name for part in value for name in part} - set(fields):
        raise JobyardError(f"a component has no '{name}'", suggest(str(name), fields))
    return tuple(map(read_resources, value))


READERS: Final[Mapping[str, Callable[[Any], Any]]] = {
    "cores": lambda value: whole_number(value, 1),
    "memory": memory_size,
    "gpus": _gpus,
    "time": time_limit,
    "nodes": lambda value: whole_number(value, 1),
    "tasks": lambda value: whole_number(value, 1),
    "components": _components,
}


def check_tasks(cores: int, tasks: int) -> None:
    if cores % tasks:
        raise JobyardError(
            f"{cores} cores cannot be shared evenly by {tasks} tasks",
            "Both are for each node. Make cores a multiple of tasks.",
        )


def read_resources(values: Mapping[str, object]) -> Resources:
    """Parse a job's resources. A name that is not a field of `Resources` is a named resource."""
    fields, named = {}, {}
    for name, value in values.items():
        try:
            if name not in READERS:
                named[name] = whole_number(value)
            elif value is not None:
                fields[name] = READERS[name](value)
        except JobyardError as error:
            raise JobyardError(f"{name}: {error.problem}", error.remedy) from None
    tasks = fields.get("tasks", 1)
    check_tasks(fields.setdefault("cores", tasks), tasks)
    return Resources(named=tuple(sorted(item for item in named.items() if item[1]))).changed(fields)
