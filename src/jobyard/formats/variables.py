"""Find the inherited environment variables that a command or a script names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Final

from jobyard.formats.describe import outside_values
from jobyard.formats.user_code import is_users
from jobyard.model.fingerprint import variable_conditions, variable_digest
from jobyard.model.job import NO_CONDITIONS

COMMENT: Final = re.compile(r"^[ \t]*+#.*+", re.MULTILINE)
# As in $N, ${#N}, os.environ["N"], $ENV{N}, process.env.N, `printenv N` and [[ -v N ]].
_READ: Final = re.compile(r"""(?:\$|\$\{[#!]|["'{]|\benv[.:]|\bprintenv |-v )([A-Za-z_]\w*+)""")
_ARITHMETIC: Final = re.compile(r"\(\(([^\n]{1,500}?)\)\)")
_ASSIGNMENT: Final = re.compile(
    r"(?:^|; )(?:export |readonly )?([A-Za-z_]\w*+)=((?:(?!; |&& ).)*+)", re.MULTILINE
)
_NAME: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# What a login, a terminal, a scheduler or Jobyard sets differs by the day and by the node.
_AMBIENT: Final = re.compile(
    r"_|HOME|USER|USERNAME|LOGNAME|UID|SHELL|SHLVL|(MAN|INFO)?PATH|(OLD)?PWD|HOST(NAME|TYPE)?|MAIL"
    r"|TMP(DIR)?|TEMP|(COLOR)?TERM|DISPLAY|LANG(UAGE)?|COLUMNS|LINES|PS\d|STY|TMUX(_PANE)?|IFS"
    r"|KRB5CCNAME|ENVIRONMENT|LOADEDMODULES|MODULE(PATH|SHOME)|JOB_(ID|NAME)|NSLOTS|\w+_NUM_THREADS"
    r"|\w+_VISIBLE_DEVICES"
    r"|(LC|XDG|SSH|DBUS|BASH|LMOD|SLURMD?|SBATCH|SRUN|SALLOC|OAR|PBS|LSB|SGE|_CONDOR|JOBYARD)_\w+"
)


def conditions_of_code(code: str) -> dict[str, str]:
    """Make a result depend on the variables that this code names, and gets from here."""
    if "$" not in code and "env" not in code and "ENV" not in code:
        return NO_CONDITIONS
    return variable_conditions(user_values(names_read(code))) or NO_CONDITIONS


def conditions_of_function(function: object) -> dict[str, str]:
    """Do so for the variables that a function and its helpers read, or name in commands."""
    texts: list[str] = []
    seen, functions = set(), [function]
    while functions:
        one = functions.pop()
        if isinstance(one, FunctionType) and one not in seen and is_users(one.__code__.co_filename):
            seen.add(one)
            functions += (value for _, value in outside_values(one))
            texts += _texts(one.__code__)
    return conditions_of_code("\n".join(texts))


@cache
def names_in_body(code: CodeType) -> list[str]:
    """List the variables that one function may read."""
    return sorted(names_read("\n".join(_texts(code))))


def _texts(code: CodeType) -> Iterator[str]:
    reads = not {"environ", "getenv"}.isdisjoint(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _texts(constant)
        elif isinstance(constant, str) and (reads or "$" in constant):
            yield f"${constant}" if constant.isidentifier() else constant


def names_read(code: str) -> set[str]:
    """List the variables that some code may read before it sets them."""
    code = COMMENT.sub("", code)
    first_read: dict[str, int] = {}
    for position, name in sorted(_reads(code), reverse=True):
        first_read[name] = position
    for match in _ASSIGNMENT.finditer(code):
        if first_read.get(match[1], -1) > match.end():
            del first_read[match[1]]
    return set(first_read)


def user_values(names: Iterable[str]) -> dict[str, str]:
    """Give the values of those that are set, other than by a login or a scheduler."""
    return {
        name: os.environ[name]
        for name in sorted(names)
        if _NAME.fullmatch(name) and name in os.environ and not _AMBIENT.fullmatch(name)
    }


def digest_of_environment() -> str:
    """Stand for the variables that a job may depend on, and for where programs are found."""
    values = user_values(os.environ) | {"PATH": os.environ.get("PATH", "")}
    return variable_digest("", repr(values))


def _reads(code: str) -> Iterator[tuple[int, str]]:
    yield from ((match.start(), match[1]) for match in _READ.finditer(code))
    for match in _ARITHMETIC.finditer(code):
        yield from ((match.start(), name) for name in _NAME.findall(match[1]))
