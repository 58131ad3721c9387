"""Stable text for Python values and functions, as fingerprints hold them.

It must be the same in every process, and across comments, formatting and Python versions.
`describe` is for a fingerprint's code and parameters, and is frozen: any change to its text would
rerun stored results. `describe_fully` tells more values apart, and is for the conditions.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import linecache
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache, partial
from hashlib import sha256
from struct import Struct
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Final

from jobyard.formats.name_use import own_attributes
from jobyard.formats.randomness import is_unseeded, shared_module
from jobyard.formats.user_code import is_users
from jobyard.model.errors import JobyardError

_LONGEST: Final = 200  # characters; longer text is replaced by its digest
_DEEPEST: Final = 100
_PLAIN: Final = str, int, float, bool, complex, range, type(None)
_TEXT: Final = str, bytes, bytearray, os.PathLike
_SEEN_AS_CONTENTS: Final = *_TEXT, list, tuple, set, frozenset, Mapping
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def describe(value: object) -> str:
    return _shortened(_describe(value, [], set(), fully=False))


def describe_fully(value: object) -> str:
    return _shortened(_describe(value, [], set(), fully=True))


def details_of(values: Mapping[str, object]) -> dict[str, str]:
    """Describe fully those of these values of which `describe` may leave something out."""
    return {name: describe_fully(one) for name, one in values.items() if type(one) not in _PLAIN}


def describe_function(function: object) -> tuple[str, dict[str, str]]:
    """Its code, and each outside value or helper that the code names."""
    if not isinstance(function, FunctionType):
        return describe(function), {}
    uses = {
        f"'{name}' of the function": describe(value)
        for name, value in dict(outside_values(function)).items()
        if not isinstance(value, ModuleType) and value is not function
    }
    return sha256(_code_text(function.__code__).encode(errors="replace")).hexdigest()[:32], uses


def draws_numbers(value: object, seen: set[object]) -> bool:
    """Say whether a function, or a helper of it, names `random`, NumPy's, or a part of either."""
    if not (isinstance(value, FunctionType) and is_users_value(value)):
        is_module = isinstance(value, ModuleType) and value.__name__.endswith("random")
        return is_module or bool(shared_module(getattr(value, "__self__", None)))
    if value in seen:
        return False
    seen.add(value)
    return "random'" in _code_text(value.__code__) or any(
        draws_numbers(inner, seen) for _, inner in outside_values(value)
    )


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else sha256(text.encode(errors="replace")).hexdigest()[:32]


def _describe(value: Any, outer: list[int], seen: set[object], fully: bool) -> str:
    """Give the stable text of a value.

    `outer` has the ids of what contains it; `seen`, the functions and classes so far.
    """
    if type(value) in _PLAIN:
        return repr(value)
    if id(value) in outer:
        return "..."
    if len(outer) > _DEEPEST * (1 + fully) and not isinstance(value, _TEXT):
        raise JobyardError(f"a value is nested over {_DEEPEST} deep", "Pass it in a file.")
    inner = partial(_describe, outer=[*outer, id(value)], seen=seen, fully=fully)
    if not fully:
        return _outline(value, inner, seen)
    if value is os.environ or shared_module(value):  # variables and seeds count in their own ways
        return shared_module(value) or "os.environ"
    if isinstance(value, set | frozenset | Mapping):
        # A definition is spelled out where it is first met, which must not be left to chance.
        keys = sorted(value, key=lambda k: repr(k) if type(k) in _PLAIN else inner(k, seen={*seen}))
        table = value if isinstance(value, Mapping) else None
        items = (f"{inner(key)}: {inner(table[key])}" if table else inner(key) for key in keys)
        text = f"{{{', '.join(items)}}}"
    elif isinstance(value, type | FunctionType) and value in seen:
        return str(value.__name__)
    else:
        text = _outline(value, inner, seen)
    return " ".join([text, *map(inner, _left_out(value))])


def _outline(value: Any, inner: Callable[[object], str], seen: set[object]) -> str:
    """Give the text that `describe` has for a value, with `inner` for that of its parts."""
    if isinstance(value, bytes | bytearray):
        return sha256(value).hexdigest()
    if isinstance(value, str | os.PathLike):
        return repr(str(os.fspath(value)))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(inner, value)))}}}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{inner(k)}: {inner(v)}' for k, v in value.items()))}}}"
    if isinstance(value, type | FunctionType) and is_users_value(value):
        if value in seen:  # or helpers that share helpers would take exponential time
            return value.__name__
        seen.add(value)
        if isinstance(value, type):
            return value.__qualname__ + inner([value.__bases__, class_members(value)])
        return _code_text(value.__code__) + inner(dict(outside_values(value)))
    if isinstance(value, Enum):
        return inner([type(value), value.name, value.value])
    if isinstance(value, staticmethod | classmethod | property):
        return inner(value.fget if isinstance(value, property) else value.__func__)
    if wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):
        return inner(wrapped)
    if isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType):
        return value.__name__
    if isinstance(value, MethodType) and not is_users_value(value.__func__):
        return str(value.__name__)  # `random.choice` is a method of an object that keeps changing
    if is_unseeded(value):
        return f"unseeded {type(value).__name__}"
    try:
        parts = value.__reduce_ex__(4)
    except Exception:
        return type(value).__qualname__
    if isinstance(parts, str):
        return parts
    return inner([list(part) if isinstance(part, Iterator) else part for part in parts])


def _left_out(value: Any) -> Iterator[object]:
    """Give the parts of a value that its `_outline` lacks."""
    kind, members = type(value), getattr(value, "__dict__", {})
    if isinstance(value, type | FunctionType) and is_users_value(value):
        if isinstance(value, type):
            fields = members.get("__pydantic_fields__", {})
            yield kind, class_defaults(value), members.get("__match_args__")
            yield {name: (field.annotation, field.metadata) for name, field in fields.items()}
        elif members:
            yield {name: one for name, one in own_attributes(value).items() if name[:2] != "__"}
    elif isinstance(value, property):
        yield value.fset, value.fdel
    elif isinstance(value, staticmethod | classmethod):
        yield kind.__name__
    elif "__wrapped__" in members:
        yield members.get("registry")  # of `singledispatch`
    elif isinstance(value, type | FunctionType | BuiltinFunctionType | MethodType):
        # A library's private modules come and go with its versions.
        yield str(value.__module__).partition("._")[0], getattr(value, "__self__", None)
        if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:
            yield [one for name, one in outside_values(value) if name in value.__code__.co_freevars]
    elif isinstance(value, _SEEN_AS_CONTENTS):
        if is_users_value(kind):
            yield kind, members
        elif kind not in (list, dict, bytes):
            yield kind.__name__
        if isinstance(value, defaultdict):
            yield value.default_factory
    elif isinstance(value, Struct):
        yield value.format
    elif not isinstance(value, ModuleType | Enum):
        yield from _parts_if_irreducible(value)


def _parts_if_irreducible(value: Any) -> Sequence[object]:
    """Take apart a value that cannot do so itself, as a job's pickle would."""
    with contextlib.suppress(Exception):
        is_named = isinstance(value.__reduce_ex__(4), str)
        return [type(value)] if is_named else []
    from cloudpickle import Pickler  # whose table includes that of `copyreg`

    with contextlib.suppress(Exception):
        parts = Pickler.dispatch_table[type(value)](value)
        return [parts if isinstance(parts, str) else parts[1:]]
    return [type(value), getattr(value, "__dict__", {})] if is_users_value(type(value)) else []


def is_users_value(value: object) -> bool:
    if isinstance(value, FunctionType):
        return is_users(value.__code__.co_filename)
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    file = getattr(module, "__file__", None)
    return is_users(file) if file else getattr(module, "__name__", "") == "__main__"


def class_members(cls: type) -> dict[str, object]:
    """A class's members, less what Python and decorators add, which differs between versions."""
    members = {**vars(cls), **getattr(cls, "__members__", {})}
    return {
        name: member
        for name, member in members.items()
        if not name.endswith("_") or _is_written(getattr(member, "__func__", member))
    }


def class_defaults(cls: type) -> dict[str, object]:
    """Give the defaults that `class_members` lacks: factories, slots, and names like `lambda_`."""
    members = vars(cls)
    fields = {one.name: one for one in members.get("__attrs_attrs__", ())}
    for table in "__dataclass_fields__", "__pydantic_fields__":
        fields |= members.get(table, {})
    found = {name: one for name, one in members.items() if name[-1:] == "_" != name[:1]}
    for name, field in fields.items():
        factory = getattr(field, "default_factory", None)
        default = factory if callable(factory) else field.default
        if type(default).__module__ != "dataclasses" and default is not members.get(name, field):
            found[name] = default
    return found


def _is_written(member: object) -> bool:
    return (
        isinstance(member, FunctionType)
        and is_users_value(member)
        and not member.__code__.co_filename.startswith("<")
    )


def outside_values(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, attributes in sorted(_global_names(function.__code__)):
        if name in function.__globals__ and not name.startswith("__"):
            value = function.__globals__[name]
            for attribute in attributes:  # `helpers.tidy`, where the module is the user's own
                if isinstance(value, ModuleType) and attribute in vars(value):
                    member = vars(value)[attribute]
                    if is_users_value(value) or (
                        isinstance(member, ModuleType) and is_users_value(member)
                    ):
                        name, value = f"{name}.{attribute}", member
                        continue
                break
            yield name, value
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue
    if function.__defaults__ or function.__kwdefaults__:
        yield "defaults", (function.__defaults__, function.__kwdefaults__)


@cache
def _global_names(code: CodeType) -> frozenset[tuple[str, tuple[str, ...]]]:
    """The global names that code reads, each with the chain of attributes that is read from it."""
    chains: list[list[str]] = []
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            chains.append(chain := [instruction.argval])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            chain = []
    names = {(name, tuple(attributes)) for name, *attributes in chains}
    return frozenset(names).union(
        *(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


def _code_text(code: CodeType) -> str:
    source = "".join(linecache.getlines(code.co_filename))
    return _definitions(source).get((code.co_name, code.co_firstlineno)) or _bytecode_text(code)


def _bytecode_text(code: CodeType) -> str:
    constants = [
        _bytecode_text(constant) if isinstance(constant, CodeType) else describe(constant)
        for constant in code.co_consts
    ]
    return f"{code.co_code.hex()} {constants} {code.co_names}"


@cache
def _definitions(source: str) -> dict[tuple[str, int], str]:
    """The text of each function in a file, by its name and first line."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    nodes = [node for node in ast.walk(tree) if isinstance(node, _Definition)]
    for node in nodes:
        if not isinstance(node, ast.Lambda) and ast.get_docstring(node) is not None:
            del node.body[0]
    found: dict[tuple[str, int], str] = {}
    for node in nodes:
        line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
        key = getattr(node, "name", "<lambda>"), line
        found[key] = found.get(key, "") + _tree_text([node.args, node.body])
    return found


def _tree_text(node: object) -> str:
    """Like `ast.dump`, less the empty fields that each Python version adds."""
    if isinstance(node, list):
        return f"[{','.join(map(_tree_text, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [
        f"{name}={_tree_text(value)}"
        for name, value in ast.iter_fields(node)
        if value is not None and value != [] and (value != "" or name != "value")
    ]
    return f"{type(node).__name__}({','.join(fields)})"
