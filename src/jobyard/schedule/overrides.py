"""Resources that were raised by policy or changed on release, and are remembered."""

from __future__ import annotations

from msgspec import structs

from jobyard.model.records import JobRecord, Override
from jobyard.model.resources import Resources


def remember(record: JobRecord, name: str, amount: float) -> None:
    earlier = (record.overrides or {}).get(name)
    override = Override(amount, earlier.declared if earlier else None)
    record.overrides = {**(record.overrides or {}), name: override}


def applied(record: JobRecord, first: Resources, current: Resources) -> Resources:
    """`first` is what the workflow declares for a first attempt, and `current` for this one."""
    kept, changes = {}, {}
    for name, override in (record.overrides or {}).items():
        declared, now = getattr(first, name) or 0, getattr(current, name) or 0
        if override.declared in (None, declared):
            kept[name] = Override(override.amount, declared)
            amount = max(override.amount, now) if now > declared else override.amount
            changes[name] = amount if name == "time" else int(amount)
    record.overrides = kept or None
    return structs.replace(current, **changes)
