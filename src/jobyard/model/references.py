"""What commands and scripts name, and the user's files and installed programs behind the names."""

from __future__ import annotations

import re
from enum import IntEnum
from typing import Final

from msgspec import Struct

from jobyard.model.files import FileState

UNKNOWN: Final = "$_"  # in a word, stands for text that only the running shell can know
ANY_KEY: Final = "*"  # as a variable, says that the code looks variables up
_CHARACTERS: Final = re.compile(r"\[[\w!^-]+\](?![^{]*\})")  # but not as in `{input[0]}`


def is_pattern(word: str) -> bool:
    """Whether a word stands for all the files that match it, as `data/*.txt` does."""
    return "*" in word or "?" in word or ("[" in word and bool(_CHARACTERS.search(word)))


class Role(IntEnum):
    """What a word is to the code that has it. Stored, so add to the end."""

    COMMAND = 0  # a program, by its name or its path
    SCRIPT = 1  # a file of code, which `runner` reads
    ARGUMENT = 2  # any other word, which may be a file that is read
    WRITTEN = 3  # a file that the command writes
    IMPORT = 4  # a Python module; with no `runner`, as the importing code's Python finds it
    LOADED = 5  # a module of which a function's recipe already describes the part that it uses
    IMPORT_FOLDER = 6  # a folder that a script adds to `sys.path`
    BODY = 7  # a script whose own text is in the recipe, so that only what it names is new
    VARIABLE = 8  # a word that may be the name of an environment variable that a script reads


class Reference(Struct, frozen=True, array_like=True, gc=False):
    role: Role
    word: str  # without quotes; it may have variables
    runner: str = ""  # the interpreter, as the command names it
    # What the code has changed by then; each may have variables too:
    folder: str = ""
    path: str = "$PATH"
    python_path: str = "$PYTHONPATH"


References = tuple[Reference, ...]


class Scan(Struct, array_like=True, gc=False):
    """What a file names. It is stored, so that the file is read only when it has changed."""

    path: str
    version: str  # of its contents, and of the way in which they were read
    language: str
    references: References


class OwnFiles(Struct, frozen=True, gc=False):
    """What a job's references lead to. Paths within the project are relative. Jobs share one."""

    code: dict[str, FileState] = {}  # scripts and programs, and what they import or source
    data: dict[str, FileState] = {}  # other files that the command names, such as configuration
    loaded: dict[str, FileState] = {}  # modules that must be there; see `Role.LOADED`
    digests: dict[str, str] = {}  # of `code` and `data`, by path or by pattern, for a fingerprint
    # By pattern, the digests of the matches that jobs outside the graph have made.
    made_elsewhere: dict[str, dict[str, str]] = {}
    programs: dict[str, str] = {}  # as `Fingerprint.programs` has them
    installed: dict[str, FileState] = {}  # for each but the system's, a file that shows a change
    watched: frozenset[str] = frozenset()  # the paths of `code`, as `Setting.watched` has them
    variables: frozenset[str] = frozenset()  # the names that `code` may look up
