"""Find what a script has changed in the user's modules, which a new import would not have.

The rest is left to each process, where a line such as `DEVICE = best_device()` may give another
value. No one saw a module as it was just after its import, so the user's code is the evidence.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, Final, NamedTuple

from jobyard.formats.pickling import dumps

_IMMUTABLE: Final = frozenset({type(None), bool, int, float, str, bytes})
_ABSENT: Final = object()


class _Writes(NamedTuple):
    """The names that some code changes, wherever they may be defined."""

    assigned: set[str]  # as `config.RATE = 2` and `SETTINGS["x"] = 1` do
    touched: set[str]  # as `SETTINGS.update(...)` and `global RATE` may
    opened: set[str]  # the modules that are given whole to a function, such as `setattr`


class _Variable(NamedTuple):
    module: str
    name: str  # of a global, or `Class.attribute`
    names: Mapping[str, Any]  # that hold it
    literal: bytes  # the pickle of what the module's text gives it, if that is known
    is_required: bool  # without it, a call would be wrong

    @property
    def value(self) -> object:
        return self.names.get(self.name.rpartition(".")[2], _ABSENT)


class Assignments:
    """The places in these modules that may have been changed. `texts` has the modules by name."""

    def __init__(self, texts: Mapping[str, bytes]) -> None:
        main = vars(sys.modules["__main__"])
        script = "".join(linecache.getlines(str(main.get("__file__"))))
        cells = main.get("_ih") or ()  # those of a notebook
        writes = {name: _writes(text) for name, text in texts.items()}
        outside = [*map(_writes, (script, *cells)), *writes.values()]
        assigned = Counter(name for one in outside for name in one.assigned)
        touched = {name for one in outside for name in one.touched}
        opened = {name for one in outside for name in one.opened}
        self._places: list[_Variable] = []
        for module, text in texts.items():
            is_open, literals = module.rpartition(".")[2] in opened, _literals(text)
            for name, names in _variables(module):
                word, literal = name.rpartition(".")[2], literals.get(name, b"")
                is_required = assigned[word] > (word in writes[module].assigned)
                if literal or word in assigned or word in touched or (is_open and word == name):
                    self._places.append(_Variable(module, name, names, literal, is_required))

    def stamp(self) -> list[object]:
        """Give what differs whenever `take` would."""
        values = (place.value for place in self._places)
        return [(type(one), one) if type(one) in _IMMUTABLE else _pickle(one) for one in values]

    def take(self) -> Iterator[tuple[str, str, object, bytes]]:
        """Give each changed one's module, name, value and pickle, which is empty if it has none."""
        for place in self._places:
            if (value := place.value) is not _ABSENT:
                data = _pickle(value)
                if data != place.literal if data else place.is_required:
                    yield place.module, place.name, value, data


def _variables(module: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """List a module's globals and its classes' attributes, less what `def` and `import` give."""
    names = vars(sys.modules[module])
    for name, value in list(names.items()):
        if name.startswith("__") or isinstance(value, ModuleType):
            continue
        if not _is_defined_as(value, module, name):
            yield name, names
        elif isinstance(value, type) and not hasattr(value, "__members__"):
            for key, member in vars(value).items():
                is_method = hasattr(type(member), "__get__") and type(member) is not FunctionType
                if not (key[0] == "_" or is_method or _is_defined_as(member, module, key)):
                    yield f"{name}.{key}", vars(value)


def _is_defined_as(value: object, module: str, name: str) -> bool:
    is_definition = isinstance(value, type | FunctionType)
    return is_definition and (value.__module__, getattr(value, "__name__", "")) == (module, name)


def _pickle(value: object) -> bytes:
    with contextlib.suppress(Exception):
        return dumps(value)
    return b""


def _parse(text: str | bytes) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@cache
def _literals(text: bytes) -> dict[str, bytes]:
    """Find the globals that a module's import sets once, and to a literal. Gives their pickles."""
    lines = _parse(text).body
    run = (line for line in lines if not isinstance(line, ast.FunctionDef | ast.ClassDef))
    names = (one for line in run for one in ast.walk(line) if isinstance(one, ast.Name))
    stores = Counter(one.id for one in names if isinstance(one.ctx, ast.Store))
    found = {}
    for line in lines:
        match line:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if stores[name] == 1:
                with contextlib.suppress(ValueError, TypeError):
                    found[name] = dumps(ast.literal_eval(value))
    return found


@cache
def _writes(text: str | bytes) -> _Writes:
    found, nodes = _Writes(set(), set(), set()), list(ast.walk(_parse(text)))
    for node in nodes:
        match node:
            case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                found.assigned.update(_chain(node))
            case ast.Global(names=names):
                found.touched.update(names)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
                found.touched.update(_chain(owner))
            case ast.Call(func=ast.Name(id="setattr"), args=[owner, *_]):
                found.touched.update(_chain(owner))
        if isinstance(node, ast.Call):
            given = *node.args, *(one.value for one in node.keywords)
            found.opened.update(name for one in given for name in _chain(one)[-1:])
        elif isinstance(node, ast.Attribute) and node.attr == "__dict__":
            found.opened.update(_chain(node.value)[-1:])
    for alias in (node for node in nodes if isinstance(node, ast.alias)):
        for words in found:
            if alias.asname in words:
                words.add(alias.name.rpartition(".")[2])
    return found


def _chain(node: ast.expr) -> list[str]:
    """List the names in an expression like `a.b[0].c`. None of an object's own attributes count."""
    names: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        names[:0] = [node.attr] if isinstance(node, ast.Attribute) else []
        node = node.value
    return [node.id, *names] if isinstance(node, ast.Name) and node.id != "self" else []
