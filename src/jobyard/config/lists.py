"""Read a setting that may be one value, or lists of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any


def flatten(value: object) -> list[Any]:
    """The items of nested lists. Text, paths and functions are items."""
    if isinstance(value, str | os.PathLike | bytes | Mapping) or not isinstance(value, Iterable):
        return [value]
    items: list[Any] = []
    for item in sorted(value, key=str) if isinstance(value, set | frozenset) else value:
        if type(item) is str:
            items.append(item)
        else:
            items += flatten(item)
    return items
