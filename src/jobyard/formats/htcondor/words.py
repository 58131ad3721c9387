"""The two syntaxes of `arguments` and `environment`, and lists of files."""

from __future__ import annotations

import re
from typing import Final

from jobyard.model.errors import JobyardError

_QUOTED: Final = r"'(?:[^']|'')*+'"
_WORD: Final = re.compile(rf"(?:[^\s']|{_QUOTED})++|'")
_REMAP: Final = re.compile(r"((?:[^=;\\]|\\.)*+)=((?:[^;\\]|\\.)*+)(?:;|$)\s*+")


def arguments(text: str) -> list[str]:
    if text.startswith('"'):
        return _new_syntax(text)
    if re.search(r'(?<!\\)"', text):
        raise JobyardError(
            "a double quote has no backslash before it",
            "Write \\\", or put the whole value in double quotes and group words with '.",
        )
    return text.replace('\\"', '"').split()


def environment(text: str) -> dict[str, str]:
    entries = _new_syntax(text) if text.startswith('"') else re.split("[;\n]", text)
    variables = {}
    for entry in filter(str.strip, entries):
        name, equals, value = entry.lstrip().partition("=")
        if not equals or not name or name.startswith("-"):
            raise JobyardError(f"{entry[:200]!r} sets no variable", 'Write "NAME=value OTHER=2".')
        variables[name] = value
    return variables


def files(text: str) -> list[str]:
    names = (name.strip().strip('"') for name in re.split("[,\n]", text))
    return list(dict.fromkeys(filter(None, names)))


def remaps(text: str) -> dict[str, str]:
    text, position, found = text.strip('"').strip("; \t\n"), 0, {}
    while position < len(text):
        if not (match := _REMAP.match(text, position)) or not match[2].strip():
            raise JobyardError("this is not a list of renamings", 'Write "a = dir/b; c = d".')
        old, new = (re.sub(r"\\(.)", r"\1", part.strip()) for part in match.groups())
        found[old], position = new, match.end()
    return found


def _new_syntax(text: str) -> list[str]:
    if not re.fullmatch(r'"(?:[^"]|"")*+"', text):
        remedy = "Put the whole value in one pair of them, and double any that is inside."
        raise JobyardError("its double quotes do not match", remedy)
    found = []
    for word in _WORD.finditer(text[1:-1].replace('""', '"')):
        if word[0] == "'":
            raise JobyardError("a single quote is never closed", "Close it, or double it inside.")
        found.append(re.sub(_QUOTED, lambda match: match[0][1:-1].replace("''", "'"), word[0]))
    return found
