"""Find what a workflow has changed in the user's modules, which its jobs import anew.

Each module's values are noted as it is imported. Only those that differ later are sent to jobs, so
one that a module works out for itself, such as its node's GPU, is still worked out there.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Hashable, Iterator
from enum import EnumType
from functools import cache
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from jobyard.formats import name_use
from jobyard.formats.describe import outside_values
from jobyard.formats.function_imports import reachable, references_in_body
from jobyard.formats.name_use import ANY_NAME
from jobyard.formats.user_code import is_users
from jobyard.model.references import Role

Slot = tuple[Any, str]  # a module, or a class or function at its top, and an attribute's name

_noted: dict[object, dict[str, bytes]] = {}  # the digest of each slot, by owner and name
_addressed: dict[int, object] = {}  # kept, so that no other value gets an address in a digest


@cache
def note_imports() -> None:
    """Start noting the user's modules. Those that are imported already are taken as they are."""
    usual = SourceFileLoader.exec_module

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        usual(loader, module)
        if is_users(loader.path):
            _note(module)

    SourceFileLoader.exec_module = exec_module  # type: ignore[assignment]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name != "__main__" and isinstance(file, str) and is_users(file):
            _note(module)


def changed_slots(start: object) -> list[Slot]:
    """List the changed slots that the code in a value can read, and that a job should get."""
    slots = (slot for slot in _slots_read(start) if _has_changed(*slot) or _is_derived(*slot))
    return [slot for slot in slots if not _is_left_to_job(*slot)]


def _slots_read(start: object) -> list[Slot]:
    slots: dict[Slot, None] = {}
    names, kept = set[str](), set[str]()  # that the code so far reads, and keeps for itself
    modules: dict[ModuleType, bool] = {}  # that it holds, and whether it may read any member
    waiting = [start]
    while waiting:
        values = list(reachable(waiting))
        # A wrapper such as `lru_cache` leads to its module, which the code does not hold.
        wrappers = (one for one in values if not isinstance(one, type | FunctionType))
        homes = {str(getattr(one, "__module__", "")) for one in wrappers if callable(one)}
        for one in values:
            if isinstance(one, ModuleType) and one in _noted:
                modules[one] = modules.get(one, False) or one.__name__ not in homes
            elif isinstance(one, type | FunctionType) and one in _noted:
                slots |= dict.fromkeys((one, name) for name in _attributes(one))
            if isinstance(one, FunctionType) and is_users(one.__code__.co_filename):
                names |= (read := name_use.names_in(one))
                kept |= name_use.bookkeeping(one)
                for name in vars(one).keys() - name_use.own_attributes(one):
                    slots.pop((one, name), None)
                slots |= dict.fromkeys(_globals_of(one))
                for module, is_whole in _modules_of(one, read):
                    modules[module] = modules.get(module, False) or is_whole
        members = [
            (module, name)
            for module, is_whole in modules.items()
            for name in _attributes(module)
            if (is_whole or name in names) and (module, name) not in slots
        ]
        slots |= dict.fromkeys(members)
        waiting = [attribute(*slot) for slot in members]
        for index, one in enumerate(waiting):
            if isinstance(one, ModuleType) and one in _noted:  # as in `package.module.NAME`
                modules.setdefault(one, False)
                waiting[index] = None
    return [slot for slot in slots if slot[1] in names or slot[1] not in kept]


def _globals_of(function: FunctionType) -> Iterator[Slot]:
    for path, _ in outside_values(function):
        names = function.__globals__
        owner = sys.modules.get(names.get("__name__", ""))
        for name in path.split("."):
            if isinstance(owner, ModuleType) and owner in _noted and name in vars(owner):
                yield owner, name
            owner = names.get(name)
            names = getattr(owner, "__dict__", {})


def _modules_of(function: FunctionType, read: set[str]) -> Iterator[tuple[ModuleType, bool]]:
    """Give the user's modules that a function imports, and whether it may read them whole."""
    names = function.__globals__
    wanted = {names.get("__name__", ""): True} if ANY_NAME in read else {}
    for one in references_in_body(function.__code__, names.get("__package__") or ""):
        name = one.word if one.role is Role.IMPORT else ""
        while name:
            wanted.setdefault(name, name_use.may_read_whole(function, name))
            name = name.rpartition(".")[0]
    for name, is_whole in wanted.items():
        if isinstance(module := sys.modules.get(name), ModuleType) and module in _noted:
            yield module, is_whole


def _note(module: ModuleType) -> None:
    own = [
        one
        for one in vars(module).values()
        if issubclass(type(one), type | FunctionType) and not isinstance(one, EnumType)
        if one.__module__ == module.__name__ and isinstance(one, Hashable)
    ]
    for owner in module, *own:
        _noted[owner] = {name: _digest(value) for name, value in _attributes(owner).items()}


def _is_derived(owner: Any, name: str) -> bool:
    """Whether a value was worked out from a changed one, which a job's import would not see."""
    value, file = attribute(owner, name), _file_of(owner)
    if value is None and name[:2] == "__":
        return False
    if isinstance(value, type | ModuleType) or hasattr(type(value), "__get__"):
        return False
    top = name if isinstance(owner, ModuleType) else owner.__name__
    sources = {
        word
        for use in name_use.statements(name_use.text_of(file))
        if not {top, ANY_NAME}.isdisjoint(use.bound | use.touched)
        for word in use.read_on_import()
    }
    if not sources:
        return False
    sources = name_use.names_behind({top, *sources}, name_use.users_texts())
    slots = ((one, key) for one in list(_noted) for key in _attributes(one) if key in sources)
    others = (slot for slot in slots if not isinstance(attribute(*slot), ModuleType))
    is_stale = any(_file_of(one) != file and _has_changed(one, key) for one, key in others)
    return is_stale and _is_data(value)


def _is_left_to_job(owner: object, name: str) -> bool:
    """Whether it has no pickle and only its own module sets it, as with a lazy connection."""
    from jobyard.formats.pickling import dumps

    with contextlib.suppress(Exception):
        dumps(attribute(owner, name))
        return False
    return not name_use.is_assigned_outside(name, _file_of(owner))


def _file_of(owner: object) -> str:
    module = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
    return str(getattr(module, "__file__", ""))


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
