"""Find what a workflow has changed in the user's modules, which its jobs import anew.

Each module's values are noted as it is imported. Only those that differ later are sent to jobs, so
one that a module works out for itself, such as its node's GPU, is still worked out there.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import pickle
import re
import sys
from collections.abc import Hashable, Iterable, Iterator
from enum import EnumType
from functools import cache
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from jobyard.formats.describe import outside_values
from jobyard.formats.user_code import is_users

Slot = tuple[Any, str]  # a module, or a class or function at its top, and an attribute's name

_noted: dict[object, dict[str, bytes]] = {}  # the digest of each slot, by owner and name
_addressed: dict[int, object] = {}  # kept, so that no other value gets an address in a digest


@cache
def note_imports() -> None:
    """Start noting the user's modules. Those that are imported already are taken as they are."""
    usual, under_way = SourceFileLoader.exec_module, list[ModuleType]()
    changed: set[str] = set()  # the names of the modules that had changed when this import began

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        if not is_users(loader.path):
            usual(loader, module)
            return
        if not under_way:
            changed.update(_changed_modules())
        under_way.append(module)
        try:
            usual(loader, module)
        finally:
            under_way.pop()
        text = "".join(linecache.getlines(loader.path)) if changed else ""
        if is_derived := not changed.isdisjoint(re.findall(r"\w+", text)):
            changed.add(module.__name__.rpartition(".")[2])
        _note(module, is_derived=is_derived)

    SourceFileLoader.exec_module = exec_module  # type: ignore[assignment]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name != "__main__" and isinstance(file, str) and is_users(file):
            _note(module, is_derived=False)


def changed_slots(used: Iterable[object]) -> list[Slot]:
    """List the changed slots of these modules, classes and functions, and those that they read."""
    slots: dict[Slot, None] = {}
    for one in used:
        if isinstance(one, ModuleType | type | FunctionType) and one in _noted:
            slots |= dict.fromkeys((one, name) for name in _attributes(one))
        if isinstance(one, FunctionType) and is_users(one.__code__.co_filename):
            slots |= dict.fromkeys(_slots_read(one))
    return [slot for slot in slots if _has_changed(*slot)]


def own_module(name: str) -> ModuleType | None:
    """Give the user's module behind the name of a module or of its member, if it is imported."""
    module = sys.modules.get(name) or sys.modules.get(name.rpartition(".")[0])
    return module if isinstance(module, ModuleType) and module in _noted else None


def _slots_read(function: FunctionType) -> Iterator[Slot]:
    for path, _ in outside_values(function):
        names = function.__globals__
        owner = sys.modules.get(names.get("__name__", ""))
        for name in path.split("."):
            if isinstance(owner, ModuleType) and owner in _noted and name in vars(owner):
                yield owner, name
            owner = names.get(name)
            names = getattr(owner, "__dict__", {})


def _note(module: ModuleType, *, is_derived: bool) -> None:
    """Note a module's values.

    One that `is_derived` from a changed module may come out otherwise in a job, so all of its
    data that can be sent counts as changed.
    """
    own = [
        one
        for one in vars(module).values()
        if issubclass(type(one), type | FunctionType) and not isinstance(one, EnumType)
        if one.__module__ == module.__name__ and isinstance(one, Hashable)
    ]
    for owner in module, *own:
        _noted[owner] = {
            name: b"" if is_derived and _is_data(value) else _digest(value)
            for name, value in _attributes(owner).items()
        }


def _changed_modules() -> set[str]:
    return {
        (owner.__name__ if isinstance(owner, ModuleType) else owner.__module__).rpartition(".")[2]
        for owner in list(_noted)
        for name, value in _attributes(owner).items()
        if not issubclass(type(value), ModuleType) and _has_changed(owner, name)
    }


def _has_changed(owner: object, name: str) -> bool:
    return _noted[owner].get(name) != _digest(attribute(owner, name))


def attribute(owner: object, name: str) -> object:
    """Give the value in a slot, without binding it."""
    return vars(owner)[name] if name in vars(owner) else getattr(owner, name)


def _attributes(owner: object) -> dict[str, object]:
    found = {name: one for name, one in vars(owner).items() if not name.startswith("__")}
    if isinstance(owner, FunctionType):
        found |= {name: getattr(owner, name) for name in ("__defaults__", "__kwdefaults__")}
    return found


def _is_data(value: object) -> bool:
    """Whether a copy can stand for a value. None can for a sentinel, or defaults that hold one."""
    try:
        pickle.dumps(value)
    except Exception:
        return False
    parts = value.values() if type(value) is dict else value if type(value) is tuple else [value]
    return not any(type(one) is object or hasattr(type(one), "__get__") for one in parts)


class _StatePickler(pickle.Pickler):
    """Writes a value's state, with the address of each part that is code or has no pickle."""

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if not isinstance(value, type | FunctionType | ModuleType) and value is not os.environ:
            with contextlib.suppress(Exception):
                if not isinstance(parts := value.__reduce_ex__(5), str):
                    return int, (), (parts[:3], [list(one or ()) for one in parts[3:5]])
        _addressed[id(value)] = value
        return int, (id(value),)


def _digest(value: object) -> bytes:
    """Digest a value, for comparison within this process."""
    from blake3 import blake3

    hasher = blake3()
    sink = SimpleNamespace(write=lambda data: hasher.update(bytes(data)))
    try:
        _StatePickler(sink, 5).dump(value)
    except Exception:
        return b"%d" % id(value)
    return hasher.digest(16)
