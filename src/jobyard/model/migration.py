"""Convert what was stored in format 1. Newer or damaged data is left as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

import msgspec

# What has been stored does not change, so these lists never do.
_PARTS: Final = {
    "executable": "command gist function argument preload step launcher environment attachments",
    "conditions": "gpus scratch checkpoint checkpoint_folder enforce_memory needs",
    "on_exit": "contested success_codes record_file",
    "transfers": "staging on_node urls directives cargo",
    "peers": "parents stage mates",
}
_RENAMED: Final = {"staging": "buffer", "cargo": "extra_files"}
_FLAGS: Final = {  # a later one overrides an earlier
    "direct": ("kind", "job"),
    "by_hand": ("kind", "by_hand"),
    "staged": ("files", "copied"),
    "carried": ("files", "carried"),
    "doomed": ("cancelling", True),
}


def migrate_orders(data: bytes) -> bytes:
    """Gather into parts the fields of the orders in an inbox's message, or in an attempt."""
    return _converted(data, _gather_parts)


def migrate_allocation(data: bytes) -> bytes:
    """Turn an allocation's flags into its kind."""
    return _converted(data, _name_kind)


def _converted(data: bytes, change: Callable[[dict[str, Any]], None]) -> bytes:
    try:
        change(fields := msgspec.json.decode(data))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return data
    return msgspec.json.encode(fields)


def _gather_parts(holder: dict[str, Any]) -> None:
    for order in holder["orders"] if "orders" in holder else [holder["order"]]:
        for part, names in _PARTS.items():
            if fields := {_RENAMED.get(n, n): order.pop(n) for n in names.split() if n in order}:
                order[part] = fields


def _name_kind(allocation: dict[str, Any]) -> None:
    for flag, (name, value) in _FLAGS.items():
        if allocation.pop(flag, False):
            allocation[name] = value
