"""The settings of the shared cache, from `[cache]` or the command line."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, Final

from jobyard.model.errors import JobyardError, suggest
from jobyard.model.files import is_url
from jobyard.model.units import MIB, parse_size


def _location(value: object) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not text.strip() or "\0" in text:
        raise JobyardError(f"{value!r} is not a place for a cache", "Give a folder or a URL.")
    text = text.removeprefix("file://")
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def _limit(value: object) -> int:
    if (size := parse_size(value)) < MIB and str(value).strip().isdecimal():
        raise JobyardError(f"{value} is a number of bytes", f"Give a unit, as in {value}G.")
    return size


_READERS: Final[Mapping[str, Callable[[object], Any]]] = {
    "location": _location,
    "size": _limit,
    "software_size": _limit,
}


def read_cache_setting(name: str, value: object) -> dict[str, Any]:
    """Read one field of `CacheSettings`."""
    if (key := name.lower().replace("-", "_")) not in _READERS:
        raise JobyardError(f"the cache has no setting '{name}'", suggest(name, list(_READERS)))
    return {key: _READERS[key](value)}
