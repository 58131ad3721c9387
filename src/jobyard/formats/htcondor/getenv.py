"""The variables that `getenv` gives a job, and which of them decide its result."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatch
from functools import lru_cache
from typing import Final

from jobyard.formats.htcondor.program import Program
from jobyard.formats.variables import user_values
from jobyard.model.errors import JobyardError
from jobyard.plan.references.variables import names_read
from jobyard.system.text import read_opening

_SCRIPTS: Final = (".sh", ".bash", ".py", ".R", ".pl", ".jl")


def inherited_names(patterns: list[str]) -> list[str]:
    """The variables of this process that a list in `getenv` chooses."""
    wanted = [pattern.upper() for pattern in patterns if not pattern.startswith("!")] or ["*"]
    barred = [pattern[1:].upper() for pattern in patterns if pattern.startswith("!")]
    return [
        name
        for name in sorted(os.environ)
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)
        and any(fnmatch(name.upper(), pattern) for pattern in wanted)
        and not any(fnmatch(name.upper(), pattern) for pattern in barred)
    ]


def named_variables(program: Program) -> dict[str, str]:
    """The values of the variables that `getenv` lists, or that it gives and the code reads."""
    if not program.getenv:
        return {}
    patterns = [] if program.getenv is True else program.getenv
    names = names_in_code(program)
    if listed := [pattern for pattern in patterns if pattern != "*" and pattern[0] != "!"]:
        names.update(inherited_names(listed))
    if patterns:
        names.intersection_update(inherited_names(patterns))
    return user_values(names - program.environment.keys())


def names_in_code(program: Program) -> set[str]:
    """The variables read by the arguments, or a script that is the executable, one or an input."""
    names = names_read("\n".join(program.arguments))
    arguments = (os.path.join(program.initialdir, word) for word in program.arguments)
    scripts = (path for path in (*arguments, *program.needs()) if path.endswith(_SCRIPTS))
    for path in filter(os.path.isfile, {*scripts, program.executable * program.is_own}):
        names |= _names_in(path, os.stat(path).st_ctime_ns)
    return names


@lru_cache(maxsize=1000)
def _names_in(path: str, _changed: int) -> set[str]:
    """The variables that a file reads, if it is a script. It is read again once it has changed."""
    try:
        text = read_opening(path)
    except JobyardError:
        return set()  # it may still be executable
    return names_read(text) if text.startswith("#!") or path.endswith(_SCRIPTS) else set()
