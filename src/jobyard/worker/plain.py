"""Recognise commands that need no shell: one program, plain words, and redirections to files."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from stat import S_ISREG
from typing import Any, Final

Redirection = tuple[Any, ...]  # a file action of `os.posix_spawn`

_WORD: Final = r"[\w./+,:@%=-]+"
_REDIRECTION: Final = re.compile(rf" (?:2>&1|(<|2?>>?) ?({_WORD}))", re.ASCII)
_COMMAND: Final = re.compile(
    rf"([\w./+,:@-]+(?: {_WORD}(?= |$))*)((?:{_REDIRECTION.pattern})*)", re.ASCII
)
_WRITE: Final = os.O_WRONLY | os.O_CREAT
_OPENINGS: Final = {
    "<": (0, os.O_RDONLY),
    ">": (1, _WRITE | os.O_TRUNC),
    ">>": (1, _WRITE | os.O_APPEND),
    "2>": (2, _WRITE | os.O_TRUNC),
    "2>>": (2, _WRITE | os.O_APPEND),
}
_BUILT_IN: Final = """
    . : alias bg bind break builtin caller case cd command compgen complete compopt continue
    coproc declare dirs disown do done echo elif else enable esac eval exec exit export false fc
    fg fi for function getopts hash help history if in jobs kill let local logout mapfile popd
    printf pushd pwd read readarray readonly return select set shift shopt source suspend test
    then time times trap true type typeset ulimit umask unalias unset until wait while
"""


class PlainCommands:
    def __init__(self, environment: Mapping[str, str]) -> None:
        # A start-up file, inherited options or an exported function can change what a word means.
        self._none = bool(environment.get("BASH_ENV") or environment.get("SHELLOPTS"))
        self._shell_words = set(_BUILT_IN.split()) | {
            name.removeprefix("BASH_FUNC_").rstrip("%()")
            for name in environment
            if name.startswith("BASH_FUNC_")
        }

    def parse(self, command: str) -> tuple[list[str], list[Redirection]] | None:
        if self._none or not (match := _COMMAND.fullmatch(command)):
            return None
        words = match[1].split(" ")
        if words[0] in self._shell_words:
            return None
        redirections: list[Redirection] = []
        for operator, path in _REDIRECTION.findall(match[2]):
            if not operator:
                redirections.append((os.POSIX_SPAWN_DUP2, 1, 2))
            elif _opens_at_once(path):
                descriptor, flags = _OPENINGS[operator]
                redirections.append((os.POSIX_SPAWN_OPEN, descriptor, path, flags, 0o666))
            else:
                return None
        return words, redirections


def _opens_at_once(path: str) -> bool:
    """Whether a redirection's file can be opened without a shell.

    Opening a pipe would stall the worker, and bash gives names under /dev its own meanings.
    """
    if path.startswith(("/dev/", "/proc/")):
        return path == "/dev/null"
    try:
        return S_ISREG(os.stat(path).st_mode)
    except OSError:
        return True
