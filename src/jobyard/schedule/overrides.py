"""Resources that were raised by policy or changed on release, and are remembered."""

from __future__ import annotations

from jobyard.model.records import JobRecord, Override
from jobyard.model.resources import Resources


def remember(record: JobRecord, name: str, amount: float, *, by_user: bool = False) -> None:
    earlier = (record.overrides or {}).get(name)
    override = Override(amount, earlier.declared if earlier else None, by_user)
    record.overrides = {**(record.overrides or {}), name: override}


def applied(record: JobRecord, first: Resources, current: Resources) -> Resources:
    """Apply a job's overrides to `current`, which the workflow declares for this attempt.

    An override lapses if `first`, which it declares for a first attempt, has changed.
    """
    kept, changes = {}, {}
    for name, override in (record.overrides or {}).items():
        declared, now = first.value_of(name), current.value_of(name)
        if override.declared in (None, declared):
            kept[name] = Override(override.amount, declared, override.by_user)
            amount = max(override.amount, now) if now > declared else override.amount
            changes[name] = amount if name in ("time", "gpus") else int(amount)
    record.overrides = kept or None
    return current.changed(changes)
