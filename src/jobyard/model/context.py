"""What a workflow's own functions are given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from jobyard.model.errors import suggest

Names = Mapping[str, int | slice]


class Values(dict[str, Any]):
    """Wildcards or parameters, read as `values.name` or `values["name"]`."""

    def __getattribute__(self, name: str) -> Any:
        # A value named `items` or `keys` wins over the method of that name.
        return self[name] if name in self else super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"there is no value named '{name}'. {suggest(name, self)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Values, (dict.copy(self),)


class StoredValue:
    """Stands for a large value in a pickle, and is unpickled as the value that its file holds."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_value, (self.path,)


def _load_value(path: str) -> Any:
    import pickle

    with open(path, "rb") as file:
        return pickle.load(file)


class Paths(list[Path]):
    """A job's inputs or outputs: a list, whose named parts are also attributes."""

    _names: Names = MappingProxyType({})

    @classmethod
    def of(cls, paths: tuple[str, ...], names: Names) -> Paths:
        made = cls(map(Path, paths))
        made._names = dict(names)
        return made

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._names[key] if isinstance(key, str) else key)

    def __getattribute__(self, name: str) -> Any:
        # An input named `index` wins over the method of that name.
        if not name.startswith("_") and name in self._names:
            return self[name]
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"there is no path named '{name}'. {suggest(name, self._names)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Paths.of, (tuple(map(str, self)), self._names)

    def __str__(self) -> str:
        return " ".join(map(str, self))

    def __fspath__(self) -> str:
        if len(self) != 1:
            raise TypeError(f"this is {len(self)} paths, not one; choose by index or by name")
        return str(self)


@dataclass(frozen=True)
class JobContext:
    """The argument of a job's function."""

    id: str
    input: Paths
    output: Paths
    wildcards: Values
    params: Values
    cores: int
    memory_mb: int
    attempt: int
    checkpoint: Path | None
    _scratch: Path
    buffers: Values = field(default_factory=Values)  # the paths of persistent ones
    log: Paths = field(default_factory=Paths)

    @property
    def scratch(self) -> Path:
        self._scratch.mkdir(parents=True, exist_ok=True)
        return self._scratch


@dataclass(frozen=True)
class ResourceContext:
    """The argument of a function that computes a resource."""

    wildcards: Values
    input_size: int  # bytes
    attempt: int
