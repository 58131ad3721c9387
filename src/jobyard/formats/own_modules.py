"""Keep the text of the user's imported modules, so that a later edit reaches no job."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from collections.abc import Iterable, Mapping
from importlib.util import decode_source

from jobyard.formats.user_code import is_users

_texts: dict[str, tuple[object, bytes]] = {}  # by file, with the spec that a reload replaces


def imported_modules() -> dict[str, bytes]:
    """Give each one's text as first seen, by its absolute path."""
    found = {}
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        file, spec = names.get("__file__"), names.get("__spec__")
        if spec and isinstance(file, str) and file.endswith(".py") and is_users(file):
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                found[os.path.abspath(file)] = _text_of(file, spec)
    return found


def carried(modules: Mapping[str, bytes], watched: Iterable[str]) -> dict[str, bytes]:
    """Give the texts for a job, also by the relative paths that a copy of the project has."""
    live = set(map(os.path.realpath, watched))
    return {
        name: text
        for path, text in modules.items()
        if os.path.realpath(path) not in live
        for name in (path, os.path.relpath(path))
    }


def _text_of(file: str, spec: object) -> bytes:
    if file not in _texts or _texts[file][0] is not spec:
        with open(file, "rb") as source:
            text = source.read()
        lines = [line + "\n" for line in decode_source(text).split("\n")]
        linecache.cache[file] = len(text), None, lines, file  # fingerprints read it there
        _texts[file] = spec, text
    return _texts[file][1]
