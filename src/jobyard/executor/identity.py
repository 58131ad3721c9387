"""Digest a call's function or arguments, in the same way in every run of a script.

A pickle will not do: it changes with the order of sets, the lines that code is on and the sharing
of strings, and has only the name of a function that can be imported. Nor will `formats.describe`,
which takes a list for a tuple, and `math.sin` for `numpy.sin`.
"""

from __future__ import annotations

import ast
import io
import marshal
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from pickle import PickleBuffer
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final

from blake3 import blake3

from jobyard.executor.own_code import READS_ARGV, OwnCode
from jobyard.executor.packing import CallPickler, is_seeded_generator
from jobyard.formats import name_use
from jobyard.formats.describe import class_defaults, class_members, is_users_value, outside_values
from jobyard.formats.function_imports import references_in_body
from jobyard.formats.variables import names_in_function
from jobyard.model.references import Role

_SCALARS: Final = frozenset({type(None), bool, int, float, complex, str, bytes})
_WITHOUT_SHARING: Final = 2  # the last version of marshal that writes equal values alike
# It only reports progress, and has a new UUID in every run.
_IGNORED: Final = "sklearn.callback._callback_context"
# A text that could name a file has an extension or a slash, and is one line.
_FILE_NAME: Final = re.compile(r"/|\.\d?[A-Za-z]\w{0,11}$")
_LONGEST_NAME: Final = 1000
_OF_CODE: Final = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags"),
)


class Identity:
    """The digest of a value, and the paths in it, whose contents the digest leaves out.

    What a function or a class in it names, as a global or otherwise, is listed apart.
    """

    __slots__ = (
        *("_code", "_is_named", "_seen", "digest", "_names", "_imported", "_whole"),
        *("named_generators", "named_paths", "paths", "texts"),
    )

    def __init__(self, value: object, code: OwnCode) -> None:
        self.paths: list[str] = []
        self.texts: list[str] = []  # those that could be paths
        self.named_paths: list[str] = []
        self.named_generators: list[object] = []  # the seeded ones
        self._is_named = False  # of the value in hand
        self._code = code
        self._seen: dict[int, tuple[int, object]] = {}  # each is kept, so its id stays its own
        self._names: set[str] = set()  # that its code reads
        self._imported: set[str] = set()  # the modules that its code holds
        self._whole: set[str] = set()  # those of which it may read any member
        self.digest = self._digest(value)
        known = 0  # a changed value may hold more code
        while self._imported and known < (known := len(self._names) + len(self._imported)):
            changed = code.values_behind(self._imported, self._names, self._whole)
            self.digest = self._digest([self.digest, changed], is_named=True)
        self._seen.clear()

    def _digest(self, value: object, *, is_named: bool = False) -> bytes:
        hasher, waiting = blake3(), [value]
        # The place in `waiting` at which a definition's parts start.
        named_from = 0 if is_named else sys.maxsize
        while waiting:
            kind = type(value := waiting.pop())
            if len(waiting) < named_from:
                named_from = sys.maxsize
            if kind in _SCALARS or (kind in (list, tuple) and _are_scalars(value)):
                hasher.update(marshal.dumps(value, _WITHOUT_SHARING))  # type: ignore[arg-type]
                if len(waiting) < named_from:
                    self._take_texts(value if isinstance(value, list | tuple) else (value,))
            elif isinstance(value, PickleBuffer | bytearray):
                data = value.raw() if isinstance(value, PickleBuffer) else value
                hasher.update(b"buffer" + blake3(data).digest())
            elif id(value) in self._seen:
                hasher.update(b"again %d;" % self._seen[id(value)][0])
            else:
                if kind not in (tuple, frozenset, CodeType):  # compiling may or may not share these
                    self._seen[id(value)] = len(self._seen), value
                self._is_named = len(waiting) >= named_from
                if not self._is_named and isinstance(value, FunctionType | type):
                    named_from = len(waiting)
                self._code.require_sendable(value)
                parts = self._parts(value)
                hasher.update(f"<{kind.__name__} {len(parts)}>".encode())
                waiting += parts
        return hasher.digest(16)

    def _take_texts(self, values: Sequence[object]) -> None:
        for one in values:
            is_short = type(one) is str and len(one) < _LONGEST_NAME
            if is_short and _could_name_file(str(one)):
                self.texts.append(str(one))

    def _parts(self, value: Any) -> Sequence[object]:
        if type(value) in (list, tuple):
            return value  # type: ignore[no-any-return]
        if type(value) is dict:
            return (tuple(value), tuple(value.values())) if value else ()
        paths = self.named_paths if self._is_named else self.paths
        if isinstance(value, set | frozenset):
            members = [Identity(one, self._code) for one in value]
            paths += sorted(path for one in members for path in one.paths)
            self.named_paths += sorted(path for one in members for path in one.named_paths)
            if not self._is_named:
                self.texts += sorted(text for one in members for text in one.texts)
            return sorted(one.digest for one in members)
        if isinstance(value, Path):
            paths.append(str(value))
            return [str(value)]
        if isinstance(value, CodeType):
            return [getattr(value, name) for name in _OF_CODE]
        if isinstance(value, ModuleType):
            return self._of_module(value.__name__)
        if isinstance(value, FunctionType | type):
            return self._of_definition(value)
        if self._is_named and is_seeded_generator(value):
            self.named_generators.append(value)
        return () if type(value).__module__ == _IGNORED else self._reduce(value)

    def _of_module(self, name: str) -> Sequence[object]:
        self._imported.add(name)
        self._whole.add(name)
        return name, self._code.texts_behind(name), _version(name)

    def _of_definition(self, value: FunctionType | type) -> Sequence[object]:
        module, pickler = str(value.__module__), CallPickler(io.BytesIO())
        parts: list[object] = [module, value.__qualname__, vars(value).get("__wrapped__")]
        if not is_users_value(value) and pickler.reducer_override(value) is NotImplemented:
            return *parts, _version(module)
        if self._code.is_ahead(module):
            parts.append(self._code.texts_behind(module))
        if isinstance(value, type):
            self._code.watch({value.__name__})
            members = class_members(value)
            members.pop("__annotate_func__", None)  # it holds the number of the class's line
            return *parts, value.__bases__, members, class_defaults(value)
        named = references_in_body(value.__code__, value.__globals__.get("__package__") or "")
        modules = [one.word for one in named if one.role is Role.IMPORT]
        imported = [self._code.texts_behind(one) for one in modules]
        self._imported.update(modules)
        self._whole.update(one for one in modules if name_use.may_read_whole(value, one))
        self._names |= (read := name_use.names_in(value))
        self._code.watch(read)
        uses = dict(outside_values(value))
        if value.__globals__.get("__name__") != "__main__":  # whose globals go with the function
            if name_use.ANY_NAME in read:
                imported.append(list(self._of_module(module)))
            text = name_use.text_of(value.__code__.co_filename)
            for name in sorted(name_use.bookkeeping(value) & uses.keys()):  # as it starts out
                made = (one for one in name_use.statements(text) if not one.is_definition)
                if lines := [one.statement for one in made if name in one.bound | one.touched]:
                    uses[name] = list(map(ast.unparse, lines))
        variables = [self._code.variables.get(name) for name in names_in_function(value)]
        if _reads_argv(value.__code__):
            parts.append(sys.argv[1:])
        return *parts, value.__code__, uses, name_use.own_attributes(value), imported, variables

    def _reduce(self, value: Any) -> Sequence[object]:
        """Take an object apart as pickle does."""
        pickler = CallPickler(io.BytesIO())
        try:
            if (recipe := pickler.reducer_override(value)) is NotImplemented:
                own = pickler.dispatch_table.get(type(value))
                recipe = own(value) if own else value.__reduce_ex__(5)
        except Exception:  # it is in a module, where each process makes its own
            return [type(value)]
        if isinstance(recipe, str):
            module = str(getattr(value, "__module__", ""))
            return module, recipe, _version(module), getattr(value, "__wrapped__", None)
        return [list(part) if isinstance(part, Iterator) else part for part in recipe]


def _could_name_file(text: str) -> bool:
    return bool(_FILE_NAME.search(text)) and text.isprintable() and "://" not in text


def _reads_argv(code: CodeType) -> bool:
    inner = (one for one in code.co_consts if isinstance(one, CodeType))
    return bool(READS_ARGV.search(" ".join(code.co_names).encode())) or any(map(_reads_argv, inner))


def _are_scalars(values: Any) -> bool:
    return _SCALARS.issuperset(map(type, values))


def _version(module: str) -> str:
    package = sys.modules.get(module.partition(".")[0])
    return str(getattr(package, "__dict__", {}).get("__version__", ""))
