"""Gather the text of the user's modules, which calls carry so that no later edit reaches them."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, find_spec, resolve_name
from typing import Final

from jobyard.executor.assigned import Assignments
from jobyard.formats.name_use import ANY_NAME, names_behind, read_on_import
from jobyard.formats.own_modules import imported_modules
from jobyard.formats.user_code import is_users
from jobyard.formats.variables import user_values
from jobyard.model.references import Role
from jobyard.plan.references.languages import python_references
from jobyard.system.process_id import start_time
from jobyard.worker.call import PYTHON_VERSION
from jobyard.worker.invocation import Assigned, Sources

READS_ARGV: Final = re.compile(rb"\b(?:argv|parse_(?:known_)?args|docopt|from_cli)\b")


class OwnCode:
    """The modules that this process has imported, and those that only its functions would."""

    def __init__(self) -> None:
        self.sources: Sources = {}
        self.variables = user_values(os.environ)  # as the calls will find them
        self.edition = 0  # it grows whenever `serialise` would give something else
        self._wanted: set[str] = set()
        self._unimported: list[str] = []  # their files
        self._assignments = Assignments({})
        self._read_names: set[str] = set()  # by any call so far
        self._pickles: Assigned = {}
        self._values: dict[str, dict[str, object]] = {}  # the same, before pickling
        self._unsendable: dict[int, str] = {}  # the names of those that have no pickle, by id
        self._contents = b""  # as last refreshed
        self._stamp: object = None

    def refresh(self) -> None:
        """Take in what has been imported, reloaded, edited or assigned."""
        if self._stamp == self._take_stamp():
            return
        self.sources, self._unimported = {}, []
        texts = imported_modules()
        for name, module in list(sys.modules.items()):
            spec = getattr(module, "__dict__", {}).get("__spec__")
            if getattr(spec, "name", None) == name != "__main__" and (file := _own_file(spec)):
                self.sources[name] = file, texts.get(file, b"")
        self._assignments = Assignments({name: self._text(name) for name in self.sources})
        self._assignments.watch(self._read_names)
        self._follow([*self._wanted, *self.sources])
        self._take_values()

    def watch(self, names: set[str]) -> None:
        """Give calls what the script has changed of the values that have these names."""
        if not names <= self._read_names:
            self._read_names |= names
            if self._assignments.watch(names):
                self._take_values()

    def values_behind(self, modules: set[str], names: set[str], whole: set[str]) -> list[object]:
        """Give the changed values that code can read, which has these names and imports.

        It may read any member of the modules in `whole`.
        """
        found = sorted(self._follow(modules))
        texts = frozenset(map(self._text, found))
        read = names.union(*map(read_on_import, texts))
        for one in whole.intersection(found):
            read.update(getattr(sys.modules.get(one), "__dict__", ()))
        self.watch(read := names_behind(read, texts))
        return [
            (one, name, value)
            for one in found
            for name, value in self._values.get(one, {}).items()
            if not read.isdisjoint((*name.split("."), ANY_NAME))
        ]

    def _text(self, name: str) -> str:
        return _decoded(self.sources[name][1])

    def _take_values(self) -> None:
        self._pickles, self._values, self._unsendable = {}, {}, {}
        for name, key, value, data in self._assignments.take():
            self._values.setdefault(name, {})[key] = value
            if data:
                self._pickles.setdefault(name, {})[key] = data
            else:
                self._unsendable[id(value)] = f"{name}.{key}"
        before, self._contents = self._contents, self.serialise()
        self.edition += self._contents != before or bool(self._unsendable)
        self._stamp = self._take_stamp()

    def require_sendable(self, value: object) -> None:
        """Refuse a call that needs what the script has put in a module, if that has no pickle."""
        if name := self._unsendable.get(id(value)):
            problem = f"{name}, which the script has changed, cannot be pickled"
            raise pickle.PicklingError(f"{problem}\n  Set it inside the function.")

    def texts_behind(self, name: str) -> list[object]:
        """Give the texts and arguments that decide what an import does, and carry the modules."""
        known = len(self.sources)
        self._wanted.add(name)
        found = self._follow([name])
        self.edition += len(self.sources) > known
        modules = [(one, self.sources[one][1]) for one in sorted(found)]
        reads_argv = any(READS_ARGV.search(text) for _, text in modules)
        return [*modules, sys.argv[1:] if reads_argv else None]

    def is_ahead(self, name: str) -> bool:
        """Whether a module's text may be newer than what this process has imported."""
        with contextlib.suppress(KeyError, OSError):
            return os.path.getmtime(self.sources[name][0]) > start_time()
        return False

    def serialise(self) -> bytes:
        """Give the contents of a function file; see `worker.invocation`."""
        return pickle.dumps((sys.path, sys.argv, PYTHON_VERSION, self.sources, self._pickles))

    def _take_stamp(self) -> object:
        specs = [id(getattr(sys.modules.get(name), "__spec__", None)) for name in self.sources]
        times = [os.path.exists(file) and os.path.getmtime(file) for file in self._unimported]
        cells = len(getattr(sys.modules["__main__"], "_ih", ()))  # a notebook's
        sizes = [len(getattr(sys.modules.get(name), "__dict__", ())) for name in self.sources]
        values = self._assignments.stamp()
        return len(sys.modules), sys.path.copy(), sys.argv[:], specs, times, cells, sizes, values

    def _follow(self, names: Iterable[str]) -> set[str]:
        found: set[str] = set()
        waiting, seen = list(names), set[str]()
        while waiting:
            if not (name := waiting.pop()) or name in seen:
                continue
            seen.add(name)
            waiting.append(name.rpartition(".")[0])
            if name in self.sources or self._read(name):
                found.add(name)
                waiting += _imports(name, *self.sources[name])
        return found

    def _read(self, name: str) -> bool:
        """Take in a module that is not imported, if it is the user's."""
        if name in sys.modules or not (file := _own_file(_find(name))):
            return False
        self.sources[name] = file, b""
        with contextlib.suppress(OSError), open(file, "rb") as source:
            self.sources[name] = file, source.read()
        self._unimported.append(file)
        return True


@cache
def _decoded(text: bytes) -> str:
    with contextlib.suppress(SyntaxError, UnicodeError):
        return decode_source(text).rstrip()  # as `name_use.text_of` gives it
    return ""


def _find(name: str) -> ModuleSpec | None:
    """Find a module without importing its package."""
    package = name.rpartition(".")[0]
    with contextlib.suppress(ImportError, ValueError, KeyError):
        if not package:
            return find_spec(name)
        if _own_file(outer := _find(package)) and outer and outer.submodule_search_locations:
            return PathFinder.find_spec(name, list(outer.submodule_search_locations))
    return None


def _own_file(spec: ModuleSpec | None) -> str:
    """The source of a module of the user's. For a bare folder, the one that it would have."""
    if not spec:
        return ""
    folders = [] if spec.origin else list(spec.submodule_search_locations or ())
    file = f"{folders[0]}/__init__.py" if len(folders) == 1 else spec.origin or ""
    return os.path.abspath(file) if file.endswith(".py") and is_users(file) else ""


@cache
def _imports(name: str, file: str, text: bytes) -> list[str]:
    package = name if file.endswith("/__init__.py") else name.rpartition(".")[0]
    found = []
    with contextlib.suppress(SyntaxError, UnicodeError):
        for reference in python_references(decode_source(text)):
            with contextlib.suppress(ImportError):
                if reference.role is Role.IMPORT:
                    found.append(resolve_name(reference.word, package))
    return found
