"""Find the installed modules that a function job imports before the user's code can affect them.

Only these may be imported ahead of the job. A later import may follow a line such as
`os.environ["JAX_PLATFORMS"] = "cpu"`, or may not be reached at all.
"""

from __future__ import annotations

import dis
import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final

from jobyard.formats.describe import draws_numbers
from jobyard.formats.pickling import JobPickler
from jobyard.formats.user_code import is_users

# The instructions that import statements and docstrings compile to, and those that open a function.
_OF_IMPORTS: Final = (
    *("IMPORT_", "LOAD_CONST", "LOAD_SMALL_INT", "STORE_FAST", "STORE_NAME", "STORE_DEREF"),
    *("POP_TOP", "SWAP", "EXTENDED_ARG", "RESUME", "MAKE_CELL", "COPY_FREE_VARS"),
)
_IN_EVERY_JOB: Final = ("builtins", "cloudpickle", "jobyard", "__main__", "__jobyard_workflow__")


def first_imports(function: object, own_modules: Mapping[str, bytes]) -> tuple[str, ...]:
    """List each as `module` or `module:member`. `own_modules` has the user's texts, by path."""
    found: dict[str, None] = {}
    seen: set[str] = set()
    may_set_variables = any(b"environ" in one or b"dotenv" in one for one in own_modules.values())

    def follow(names: Iterable[str]) -> bool:
        """Take in these imports. False from the point at which one may affect the next."""
        for name in names:
            if _is_installed(module := name.partition(":")[0]):
                found[name] = None
            elif module not in seen:
                seen.add(module)
                file = getattr(sys.modules.get(module), "__file__", None) or ""
                if (text := own_modules.get(os.path.abspath(file))) is None:
                    return False
                if not follow(_leading_imports(compile(text, file, "exec"))) or may_set_variables:
                    return False
        return True

    (pickler := _NamingPickler()).dump(function)
    named = (name for name in pickler.modules if name.partition(".")[0] not in _IN_EVERY_JOB)
    is_clear = follow(sorted(named, key=lambda name: (not _is_installed(name), name)))
    if is_clear and isinstance(function, FunctionType):
        follow(_leading_imports(function.__code__))
    if "numpy" in found and draws_numbers(function, set()):
        found["numpy.random"] = None  # which NumPy would import only on first use
    return tuple(found)


class _NamingPickler(JobPickler):
    """Notes the modules that loading a pickle imports."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.modules: set[str] = set()

    def reducer_override(self, value: object) -> Any:
        recipe = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif recipe is NotImplemented and callable(value):
            self.modules.update({getattr(value, "__module__", "")} & sys.modules.keys())
        return recipe


def _leading_imports(code: CodeType) -> Iterator[str]:
    opening = takewhile(lambda one: one.opname.startswith(_OF_IMPORTS), dis.get_instructions(code))
    steps = [one for one in opening if one.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[index - 2].argval, steps[index - 1].argval
            module = "." * level + step.argval
            yield from [f"{module}:{member}" for member in members or ()] or [module]


def _is_installed(module: str) -> bool:
    try:
        spec = find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return False
    if not spec:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations
    return not any(is_users(place) for place in places or ())
