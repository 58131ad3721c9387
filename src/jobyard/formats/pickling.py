"""Serialise a job's function, and its argument, for a worker."""

from __future__ import annotations

import io
import sys
from collections.abc import Mapping
from functools import cache, lru_cache
from types import CodeType
from typing import Any, Final

import cloudpickle

from jobyard.formats.randomness import recipe_in_job
from jobyard.model.context import StoredValue, Values
from jobyard.model.layout import VALUES
from jobyard.system.digests import hash_bytes

LARGE_VALUE: Final = 16 << 10  # bytes; such a value is stored once, and not in each job's order
_CACHED: Final[Any] = type(cache(print))
_NOT_IMPORTED: Final = "__main__", "__jobyard_workflow__"


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is _CACHED and not _is_importable(value):  # pickle would only name it
            parts = value.__wrapped__, value.cache_parameters()
            return lambda function, options: lru_cache(**options)(function), parts
        if not isinstance(value, CodeType):
            return recipe_in_job(value) or super().reducer_override(value)
        # cloudpickle drops the name of the file, without which a traceback shows no lines.
        build, fields = self.dispatch_table[CodeType](value)
        return build, tuple(value.co_filename if f == "<dynamic-code>" else f for f in fields)


def _is_importable(function: Any) -> bool:
    found = None if function.__module__ in _NOT_IMPORTED else sys.modules.get(function.__module__)
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is function


def split_off_large(values: Mapping[str, Any]) -> tuple[Values, dict[str, bytes]]:
    """Replace each large value with a reference. Also returns the files that those name."""
    rest, files = Values(values), {}
    for name, value in values.items():
        if len(data := dumps(value)) > LARGE_VALUE:
            files[path := f"{VALUES}/{hash_bytes(data)[:32]}"] = data
            rest[name] = StoredValue(path)
    return rest, files


def dumps(value: object) -> bytes:
    JobPickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
