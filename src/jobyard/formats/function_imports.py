"""Find the modules that a function uses, in its body or in the user's code that it calls."""

from __future__ import annotations

import dis
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Final

from jobyard.formats.describe import is_users_value, outside_values
from jobyard.model.references import Reference, References, Role
from jobyard.plan.references.languages import scripts_named_in

_WORKFLOWS: Final = ("__main__", "__jobyard_workflow__")
_STARTS_PROGRAMS: Final = frozenset({"subprocess", "system", "shell", "check_call", "Popen"})
_PLAIN: Final = frozenset({str, int, float, bool, bytes, type(None)})


def function_references(
    function: object, params: Collection[object] = (), *, is_described: bool
) -> References:
    """List the modules and scripts that a function uses.

    `is_described` says that the recipe covers the values and helpers that the function names.

    The rest of their modules then does not count, so that one helper's edit reruns only its users.
    """
    used = Role.LOADED if is_described else Role.IMPORT
    found: set[Reference] = set()
    for value in reachable(function):
        if isinstance(value, ModuleType):
            found.add(Reference(Role.IMPORT, value.__name__))
        elif isinstance(value, FunctionType) and is_users_value(value):
            found.update(Reference(used, name) for name in _own_modules(value))
            found.update(
                references_in_body(value.__code__, value.__globals__.get("__package__") or "")
            )
            if any(_starts_programs(code) for code in nested_code(value.__code__)):
                named = (one for _, one in outside_values(value))
                words = (tuple(one) if type(one) is list else one for one in (*named, *params))
                found.update(scripts_named_in(" ".join(_texts(words))))
        elif isinstance(value, type | FunctionType):
            role = used if is_users_value(value) else Role.IMPORT
            found.add(Reference(role, str(value.__module__)))
    wanted = (one for one in found if one.word not in _WORKFLOWS)
    return tuple(sorted(wanted, key=lambda one: (one.role, one.word)))


def reachable(start: object, longest: int = sys.maxsize) -> Iterator[object]:
    """Give a value and all that it leads to, other than plain ones and the insides of libraries.

    Collections of more than `longest` items are not entered.
    """
    seen: dict[int, object] = {}
    values = [start]
    while values:
        if type(value := values.pop()) in _PLAIN or id(value) in seen:
            continue
        if isinstance(value, list | tuple | set | frozenset | dict) and len(value) > longest:
            continue
        seen[id(value)] = value
        yield value
        values += _parts(value)


def _parts(value: object) -> Iterable[object]:
    """The values through which one may lead to code."""
    if isinstance(value, ModuleType):
        return ()
    if isinstance(value, type | FunctionType):
        if not is_users_value(value):
            return [vars(value).get("__wrapped__")]
        if isinstance(value, type):
            return [*value.__bases__, *vars(value).values()]
        return [one for _, one in outside_values(value)]
    if isinstance(value, list | tuple | set | frozenset):
        return [type(value), *value]
    if isinstance(value, Mapping):
        factory = value.default_factory if isinstance(value, defaultdict) else None
        return [type(value), factory, *value.values()]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return value.fget, value.fset, value.fdel
    members = getattr(value, "__dict__", {})
    if is_users_value(type(value)):
        return type(value), members
    # A function that is compiled, as most of NumPy's are, knows its module.
    home = getattr(value, "__module__", None) if callable(value) else None
    return type(value), members.get("__wrapped__"), sys.modules.get(str(home))


def _own_modules(function: FunctionType) -> Iterator[str]:
    """The module that defines a function, and those of the user's whose members it names."""
    names = function.__globals__
    if getattr(sys.modules.get(names.get("__name__", "")), "__file__", "") == (
        function.__code__.co_filename
    ):
        yield names["__name__"]
    for code in nested_code(function.__code__):
        for name in code.co_names:
            if isinstance(module := names.get(name), ModuleType) and is_users_value(module):
                yield module.__name__
                inner = (vars(module).get(one) for one in code.co_names)
                yield from (one.__name__ for one in inner if isinstance(one, ModuleType))


@cache
def references_in_body(function: CodeType, package: str) -> list[Reference]:
    found: list[Reference] = []
    for code in nested_code(function):
        steps = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, members = steps[index - 2].argval, steps[index - 1].argval
                base = package.rsplit(".", level - 1)[0] if level else ""
                for member in members or [""]:
                    name = ".".join(filter(None, (base, step.argval, member)))
                    found.append(Reference(Role.IMPORT, name))
            elif step.argval == "import_module":
                texts = (one.argval for one in steps[index : index + 3] if "CONST" in one.opname)
                found += (Reference(Role.IMPORT, one) for one in texts if isinstance(one, str))
        if _starts_programs(code):
            found += scripts_named_in(" ".join(_texts(one.argval for one in steps)))
    return found


def _starts_programs(code: CodeType) -> bool:
    return not _STARTS_PROGRAMS.isdisjoint(code.co_names)


def _texts(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, tuple):
            yield from _texts(value)
        elif isinstance(value, str | PurePath):
            yield str(value)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
