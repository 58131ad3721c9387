"""Gather the text of the user's modules, which calls carry so that no later edit reaches them."""

from __future__ import annotations

import ast
import contextlib
import os
import pickle
import sys
from collections import Counter
from collections.abc import Iterable
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, find_spec, resolve_name
from typing import Final

from jobyard.formats.own_modules import imported_modules
from jobyard.formats.user_code import is_users
from jobyard.formats.variables import user_values
from jobyard.model.references import Role
from jobyard.plan.references.languages import python_references
from jobyard.system.process_id import start_time
from jobyard.worker.call import PYTHON_VERSION
from jobyard.worker.invocation import Sources

_PLAIN: Final = frozenset({type(None), bool, int, float, str, bytes})


class OwnCode:
    """The modules that this process has imported, and those that only its functions would."""

    def __init__(self) -> None:
        self.sources: Sources = {}
        self.variables = user_values(os.environ)  # as the calls will find them
        self.edition = 0  # it grows whenever `serialise` would give something else
        self._wanted: set[str] = set()
        self._unimported: list[str] = []  # their files
        self._constants: list[tuple[dict[str, object], str]] = []  # each in its module's globals
        self._stamp: object = None

    def refresh(self) -> None:
        """Take in what has been imported, reloaded, edited or assigned."""
        if self._stamp == self._take_stamp():
            return
        before = self.serialise()
        self.sources, self._unimported, self._constants = {}, [], []
        texts = imported_modules()
        for name, module in list(sys.modules.items()):
            spec = getattr(module, "__dict__", {}).get("__spec__")
            if getattr(spec, "name", None) == name != "__main__" and (file := _own_file(spec)):
                self.sources[name] = file, self._as_assigned(texts.get(file, b""), vars(module))
        self._follow([*self._wanted, *self.sources])
        self.edition += self.serialise() != before or not self.edition
        self._stamp = self._take_stamp()

    def texts_behind(self, name: str) -> list[tuple[str, bytes]]:
        """Give the texts of all the user's modules that an import may run, and carry them."""
        known = len(self.sources)
        self._wanted.add(name)
        found = self._follow([name])
        self.edition += len(self.sources) > known
        return [(one, self.sources[one][1]) for one in sorted(found)]

    def is_ahead(self, name: str) -> bool:
        """Whether a module's text may be newer than what this process has imported."""
        with contextlib.suppress(KeyError, OSError):
            return os.path.getmtime(self.sources[name][0]) > start_time()
        return False

    def serialise(self) -> bytes:
        """Give the contents of a function file; see `worker.invocation`."""
        return pickle.dumps((sys.path, PYTHON_VERSION, self.sources))

    def _as_assigned(self, text: bytes, names: dict[str, object]) -> bytes:
        """Add to a module's text what has been assigned to its constants: `config.RATE = 2`."""
        for name, written in _constants(text).items():
            self._constants.append((names, name))
            if type(value := names.get(name, written)) in _PLAIN and repr(value) != repr(written):
                shown = f"float('{value}')" if type(value) is float else ascii(value)
                text += f"\nglobals()[{name!a}] = {shown}\n".encode()
        return text

    def _take_stamp(self) -> object:
        specs = [id(getattr(sys.modules.get(name), "__spec__", None)) for name in self.sources]
        times = [os.path.exists(file) and os.path.getmtime(file) for file in self._unimported]
        values = [one for names, name in self._constants if type(one := names.get(name)) in _PLAIN]
        return len(sys.modules), sys.path.copy(), specs, times, values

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
def _constants(text: bytes) -> dict[str, object]:
    """Find the globals that a module sets to a plain value, and itself never sets again."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    names = (one for one in ast.walk(tree) if isinstance(one, ast.Name))
    stores = Counter(one.id for one in names if isinstance(one.ctx, ast.Store))
    found = {}
    for line in tree.body:
        match line:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if stores[name] == 1:
                with contextlib.suppress(ValueError, TypeError):
                    found[name] = ast.literal_eval(value)
    return {name: one for name, one in found.items() if type(one) in _PLAIN}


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
