"""Find what a script has changed in the user's modules, which a new import would not have.

The rest is left to each process, where a line such as `DEVICE = best_device()` may give another
value. No one saw a module as it was just after its import, so the user's code is the evidence.
"""

from __future__ import annotations

import ast
import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, Final, NamedTuple

from jobyard.formats.name_use import ANY_NAME, names_behind, read_on_import, statements, users_texts
from jobyard.formats.pickling import dumps

_IMMUTABLE: Final = frozenset({type(None), bool, int, float, str, bytes})
_ABSENT: Final = object()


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
    """The places in these modules that may have been changed. `texts` has the modules by name.

    Only those are looked at that a call may read, or the import of another module.
    """

    def __init__(self, texts: Mapping[str, str]) -> None:
        own = frozenset(texts.values())
        uses = [(text, use) for text in own | users_texts() for use in statements(text)]
        opened = {name for _, use in uses for name in use.opened}
        touching, assigning, importing = (defaultdict[str, set[str]](set) for _ in range(3))
        for text, use in uses:
            for name in use.touched:
                touching[name].add("" if use.is_definition else text)
            for name in use.rebound | use.filled:
                assigning[name].add(text)
        for text in own:
            for name in names_behind(read_on_import(text), own):
                importing[name].add(text)
        self._places: list[_Variable] = []
        self._unread: list[_Variable] = []
        for module, text in texts.items():
            is_open, literals = module.rpartition(".")[2] in opened, _literals(text)
            for name, holder in _variables(module):
                word, literal = name.rpartition(".")[2], literals.get(name, b"")
                # What a module's own import does to it, each process does too.
                if literal or touching[word] - {text} or (is_open and word == name):
                    place = _Variable(module, name, holder, literal, bool(assigning[word] - {text}))
                    (self._places if importing[word] - {text} else self._unread).append(place)

    def watch(self, names: set[str]) -> bool:
        """Look at the places with these names too. Says whether any are new."""
        unread, self._unread = self._unread, []
        for place in unread:
            is_read = not names.isdisjoint((*place.name.split("."), ANY_NAME))
            (self._places if is_read else self._unread).append(place)
        return len(self._unread) < len(unread)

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


@cache
def _literals(text: str) -> dict[str, bytes]:
    """Find the globals that a module's import sets once, and to a literal. Gives their pickles."""
    run = [use for use in statements(text) if not use.is_definition]
    stores = Counter(name for use in run for name in (*use.bound, *use.touched))
    found = {}
    for use in run:
        match use.statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if stores[name] == 1:
                with contextlib.suppress(ValueError, TypeError):
                    found[name] = dumps(ast.literal_eval(value))
    return found
