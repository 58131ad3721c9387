"""The macro language of submit files: `$(name)`, `$(name:default)` and the `$FUNCTION()`s."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from random import Random
from typing import Final

from msgspec import Struct

from jobyard.formats.htcondor import classads
from jobyard.formats.htcondor.reading import DEEPEST, FileReader
from jobyard.model.errors import JobyardError
from jobyard.model.units import MIB

LONGEST_VALUE: Final = MIB
_PIECE: Final = re.compile(r"\$(\$|[A-Za-z_]{0,20})\(|[()]")
_REFERENCE: Final = re.compile(r"([\w.]+)(?::(.*))?", re.DOTALL)
_FORMAT: Final = re.compile(r"((?:[^%]|%%)*%[-+ #0]{0,5}\d{0,3}(?:\.\d{1,3})?)l{0,2}([a-zA-Z])(.*)")
_FILE_PARTS: Final = re.compile("F[fpduwnxbqa]*", re.I)


class Definition(Struct, frozen=True, gc=False):
    name: str  # as it was spelled, with `MY.` for `+`
    text: str
    place: str


def define(table: dict[str, Definition], name: str, text: str, place: str) -> None:
    """Add a macro. It is expanded where it is used, except for references to its old value."""
    name = f"MY.{name[1:]}" if name.startswith("+") else name
    if f"$({name.lower()}" in text.lower():
        old = table[name.lower()].text if name.lower() in table else ""
        itself = re.compile(rf"\$\({re.escape(name)}(?::([^()]*))?\)", re.I)
        _check_length(len(text) + len(old) * len(itself.findall(text)))
        text = itself.sub(lambda match: old or match[1] or "", text)
    table[name.lower()] = Definition(name, text, place)


class Macros:
    """The definitions as one job sees them. Names are in lower case."""

    def __init__(
        self,
        definitions: Mapping[str, Definition],
        defaults: Mapping[str, str],
        values: Mapping[str, str],
        reader: FileReader,
        folder: str = "",
    ) -> None:
        """`values` go before the definitions, and `defaults` after them."""
        self.definitions = definitions
        self.referenced: set[str] = set()
        self._defaults = defaults
        self._values = values
        self.reader = reader
        self._folder = folder
        self._known: dict[str, str] = {}
        self._open: list[str] = []
        self._draws: dict[str, int] = {}

    @cached_property
    def names(self) -> set[str]:
        """Every name that the file sets, if only as a variable: `queue arguments from list`."""
        return {*self.definitions, *self._values}

    @property
    def variables(self) -> Collection[str]:
        """The `queue` statement's variables that are spelled as only a command would be."""
        return [name for name in self._values if "_" in name or name == "requirements"]

    def value(self, name: str) -> str:
        if name not in self._known:
            if name in self._open:
                raise JobyardError(f"$({name}) is defined by way of itself", "Break the cycle.")
            _check_depth(len(self._open))
            self._open.append(name)
            self._known[name] = self.expand(self._text(name))
            self._open.pop()
        return self._known[name]

    def expand(self, text: str) -> str:
        self.reader.spend(len(text))
        if "$" not in text:
            return text
        pieces: list[str] = []
        calls: list[tuple[str | None, int]] = []  # each open bracket's function, and its piece
        position = size = 0
        for match in _PIECE.finditer(text):
            pieces += text[position : match.start()], match[0]
            position = match.end()
            if match[0] != ")":
                calls.append((match[1], len(pieces) - 1))
                if match[1] is not None:
                    _check_depth(len(calls) - DEEPEST)
            elif calls and (call := calls.pop())[0] is not None:
                body = "".join(pieces[call[1] + 1 : -1])
                if (result := self._call(call[0], body)) is not None:
                    pieces[call[1] :] = [result]
                self.reader.spend(len(result or body))
                _check_length(size := size + len(result or ""))
        return "".join([*pieces, text[position:]])

    def _text(self, name: str) -> str:
        if name in self._values:
            return self._values[name]
        if name in self.definitions:
            return self.definitions[name].text
        return self._defaults.get(name, "")

    def _named(self, word: str) -> str:
        """A function's argument: the value of the macro that it names, or else the word itself."""
        name = word.strip().lower()
        if name in self._values or name in self.definitions or name in self._defaults:
            self.referenced.add(name)
            return self.value(name)
        return word.strip()

    def _call(self, function: str, body: str) -> str | None:
        """Evaluate `$FUNCTION(body)`. Returns None for what is no macro, such as `$(date +%s)`."""
        first, _, rest = body.partition(",")
        match function.upper():
            case "" if reference := _REFERENCE.fullmatch(body):
                self.referenced.add(name := reference[1].lower())
                return "$" if name == "dollar" else self.value(name) or reference[2] or ""
            case "ENV":
                name, _, default = body.partition(":")
                return os.environ.get(name.strip(), default)
            case "INT":
                return _formatted(int(classads.number(self._named(first))), rest or "%d")
            case "REAL":
                return _formatted(float(classads.number(self._named(first))), rest or "%.16G")
            case "STRING":
                text = self._named(first)
                return _formatted(_evaluated(text) if '"' in text else text, rest or "%s")
            case "EVAL":
                return _evaluated(self._named(body))
            case "SUBSTR":
                start, _, length = rest.partition(",")
                text = self._named(first)[self._integer(start) :]
                return text[: self._integer(length)] if length else text
            case "CHOICE":
                choices, index = self._choices(rest), self._integer(first)
                if not 0 <= index < len(choices):
                    raise JobyardError(f"$CHOICE has no item {index}", "They count from 0.")
                return choices[index]
            case "RANDOM_CHOICE":
                return self._random().choice(self._choices(body))
            case "RANDOM_INTEGER":
                low, high, step, *_ = (*map(self._integer, body.split(",")), 1, 1)
                if not rest or low > high or step < 1:
                    raise JobyardError("$RANDOM_INTEGER has no range", "Give it min, max[, step].")
                return str(self._random().randrange(low, high + 1, step))
            case "BASENAME":
                return os.path.basename(self._named(first)).removesuffix(rest.strip())
            case "DIRNAME":
                return self._file_parts("p", self._named(body))
            case _ if _FILE_PARTS.fullmatch(function):
                return self._file_parts(function[1:].lower(), self._named(body))
        return None

    def _integer(self, word: str) -> int:
        return int(classads.number(self._named(word)))

    def _choices(self, text: str) -> list[str]:
        return [one.strip() for one in (text if "," in text else self._named(text)).split(",")]

    def _random(self) -> Random:
        """A generator that draws the same at every load, so that a second run sees no change."""
        macro = "".join(self._open[-1:])
        self._draws[macro] = draw = self._draws.get(macro, 0) + 1
        job = self._values.get("cluster"), self._values.get("process")
        return Random(f"{job} {macro} {draw}")

    def _file_parts(self, options: str, path: str) -> str:
        """Evaluate `$F`, whose options choose the parts of a path."""
        path = path.strip('"')
        if "f" in options:
            path = os.path.abspath(os.path.join(self._folder, path))
        if "u" in options or "w" in options:
            path = path.replace("\\", "/") if "u" in options else path.replace("/", "\\")
        if set(options) & set("pdnx"):
            head, slash, name = path.rpartition("/")
            if "d" in options:
                head = "/".join(head.split("/")[-options.count("d") :])
            stem, dot, extension = name.rpartition(".") if "." in name else (name, "", "")
            bare = "b" in options and "n" not in options
            path = head + slash * (not bare or "x" in options) if set(options) & set("pd") else ""
            path += stem * ("n" in options) + (dot * (not bare) + extension) * ("x" in options)
        quote = ("'" if "a" in options else '"') * ("q" in options)
        return quote + path + quote


def _evaluated(text: str) -> str:
    return classads.as_text(classads.Expression(text).value({}))


def _formatted(value: float | str, pattern: str) -> str:
    match = _FORMAT.fullmatch(pattern)
    try:
        if match and "%" not in match[3].replace("%%", ""):
            return "".join(match.groups()) % value
    except (TypeError, ValueError, OverflowError):
        pass
    raise JobyardError(f"{pattern[:200]!r} is not a format for this value", "Write it like %03d.")


def _check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise JobyardError("macros are nested too deeply", "Close their brackets, or use fewer.")


def _check_length(size: int) -> None:
    if size > LONGEST_VALUE:
        raise JobyardError(f"a value grows past {LONGEST_VALUE:,} characters", "Use a file for it.")
