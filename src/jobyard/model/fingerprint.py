"""What decides a job's result, and how two such things differ."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from msgspec import Struct

from jobyard.model.errors import abridge

UNDECIDED: Final = "?"  # stands for the digest of something that is yet to be rebuilt


class Fingerprint(Struct, array_like=True, gc=False):
    code: str
    params: dict[str, str]
    inputs: dict[str, str]  # path to digest
    after: dict[str, str]  # job id to the version of its result

    def change_since(self, old: Fingerprint) -> str:
        """Why a result made under `old` is stale, or nothing if it is not known to be."""
        if self == old:
            return ""
        return (
            _names_changed("input", old.inputs, self.inputs)
            or _names_changed("parameter", old.params, self.params)
            or _parameter_changed(old.params, self.params)
            or ("its code changed" if old.code != self.code else "")
            or _values_changed("input {} changed", old.inputs, self.inputs)
            or _names_changed("prerequisite", old.after, self.after)
            or _values_changed("prerequisite {} has a new result", old.after, self.after)
        )


def _names_changed(noun: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    if added := [name for name in new if name not in old]:
        return f"{noun} {abridge(added)} was added"
    if removed := [name for name in old if name not in new]:
        return f"{noun} {abridge(removed)} was removed"
    return ""


def _parameter_changed(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    for name, value in new.items():
        if value != old[name]:
            readable = max(len(value), len(old[name])) <= 60
            return f"parameter {name} changed" + (f" from {old[name]} to {value}" * readable)
    return ""


def _values_changed(message: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    changed = [
        name
        for name, value in new.items()
        if value != old[name] and UNDECIDED not in (value, old[name])
    ]
    return message.format(abridge(changed)) if changed else ""
