"""`#DW`, `#BB` and `#BB_LUA` directives, as a request to Jobyard's own pools."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final

from msgspec import Struct

from jobyard.model.buffer import (
    BufferRequest,
    BufferTransfer,
    Persistent,
    check_buffer_name,
    parse_amount,
)
from jobyard.model.errors import JobyardError, suggest
from jobyard.system.text import read_text

_DIRECTIVE: Final = re.compile(r"(#(?:DW|BB_LUA|BB))(?=\s|$)(.*)")
_WORD: Final = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_SYMBOL: Final = re.compile(r"%(.?)")
_LITERAL: Final = "\\\\"  # it switches a line's symbols off
# These say how a buffer is mounted and tuned.
_FOR_DATAWARP: Final = ("type", "access", "access_mode", "max_mds", "optimization_strategy")
_KEYS: Final = {
    "jobdw": ("capacity", "pool"),
    "swap": (),
    "persistentdw": ("name",),
    "create_persistent": ("name", "capacity", "pool"),
    "destroy_persistent": ("name", "hurry"),
    "stage_in": ("source", "destination"),
    "stage_out": ("source", "destination"),
}


class Directive(Struct, frozen=True):
    prefix: str
    text: str  # with its continuation lines
    place: str
    component: int

    def fill(self, text: str, symbols: Mapping[str, str]) -> str:
        """Fill in the `%` symbols of a value. As in Slurm, an unknown one becomes nothing."""
        if _LITERAL in self.text:
            return text.replace(_LITERAL, "")
        return _SYMBOL.sub(lambda match: symbols.get(match[1], ""), text)

    def for_slurm(self, symbols: Mapping[str, str]) -> str:
        """The line for Slurm's own plugin, with these symbols filled in and the rest left to it."""
        text = self.text
        if _LITERAL not in text:
            escaped = {name: value.replace("%", "%%") for name, value in symbols.items()}
            text = _SYMBOL.sub(lambda match: escaped.get(match[1], match[0]), text)
        if "\n" in text:  # what follows would be a command
            raise JobyardError("a symbol's value has a line break", "Avoid it.", self.place)
        return f"{self.prefix} {text}".rstrip()


def directives_in(components: Sequence[Sequence[tuple[str, str]]]) -> Iterator[Directive]:
    for index, lines in enumerate(components):
        begun: Directive | None = None
        for line, place in lines:
            match = _DIRECTIVE.match(line.rstrip())
            if begun and not (match and match[1] == begun.prefix):
                break
            if match:
                text, place = (begun.text + match[2], begun.place) if begun else (match[2], place)
                goes_on = text.endswith("\\") and not text.endswith(_LITERAL)
                found = Directive(
                    match[1], text.removesuffix("\\" * goes_on).lstrip(), place, index
                )
                begun = found if goes_on else None
                if not goes_on:
                    yield found
        if begun:
            remedy = f"Start the next line with {begun.prefix} too."
            raise JobyardError("this line ends in a backslash", remedy, begun.place)


class BufferReader:
    """Turns the directives of one job into a request. All its components share one buffer."""

    def __init__(self, symbols: Mapping[str, str], nodes: Sequence[int], folder: str) -> None:
        self._symbols, self._nodes, self._folder = symbols, nodes, folder
        self._size, self._pool, self._hurry = 0, "", False
        self._lists: dict[str, list[Any]] = {
            name: [] for name in ("stage_in", "stage_out", "uses", "creates", "destroys")
        }

    def request(self, directives: Sequence[Directive]) -> BufferRequest | None:
        for directive in directives:
            try:
                self._read(directive)
            except JobyardError as error:
                raise error.at(directive.place) from None
        lists: dict[str, Any] = {name: tuple(items) for name, items in self._lists.items() if items}
        if not (self._size or lists):
            return None
        if not (self._size or "uses" in lists or "creates" in lists) and set(lists) != {"destroys"}:
            remedy = "Add a line such as #DW jobdw capacity=10G."
            raise JobyardError("there is no buffer to stage through", remedy, directives[0].place)
        return BufferRequest(self._size, pool=self._pool, hurry=self._hurry, **lists)

    def _read(self, directive: Directive) -> None:
        words = _WORD.findall(directive.text.partition(" #")[0])
        verb = words[0].lower() if words else ""
        if verb in _KEYS:
            del words[0]
        elif directive.prefix == "#DW" or (directive.prefix == "#BB" and "=" not in verb):
            raise JobyardError(f"'{verb}' is not a directive", suggest(verb, _KEYS))
        if verb == "swap":
            amount = "".join(words[:1])
            self._reserve(amount + "G" * amount.replace(".", "").isdecimal() + "/node", directive)
            return
        values, unknown = {}, None
        for key, _, value in (word.partition("=") for word in words):
            if key.lower() not in (*_KEYS.get(verb, _KEYS["jobdw"]), *_FOR_DATAWARP):
                remedy = "Leave it out, or run on Slurm with -o native_buffers=true."
                unknown = JobyardError(f"only Slurm's plugin could carry out '{key}'", remedy)
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            values[key.lower()] = directive.fill(value[1:-1] if is_quoted else value, self._symbols)
        self._apply(verb, values, directive)
        if unknown:
            raise unknown

    def _apply(self, verb: str, values: Mapping[str, str], directive: Directive) -> None:
        def need(key: str) -> str:
            if not values.get(key):
                raise JobyardError(
                    f"{verb or 'it'} needs {key}=", "Add it, with no space around =."
                )
            return values[key]

        if (pool := values.get("pool")) and self._pool not in ("", pool):
            raise JobyardError(f"the job already uses the pool '{self._pool}'", "Keep to one.")
        self._pool = pool or self._pool
        if verb in ("stage_in", "stage_out"):
            self._lists[verb] += self._transfers(verb, values.get("type", "file").lower(), need)
        elif verb == "persistentdw":
            self._lists["uses"].append(check_buffer_name(need("name")))
        elif verb == "create_persistent":
            size = self._amount(need("capacity"), directive)
            self._lists["creates"].append(Persistent(check_buffer_name(need("name")), size))
        elif verb == "destroy_persistent":
            if self._lists["destroys"] and self._hurry != ("hurry" in values):
                raise JobyardError("a job hurries all its destroying or none", "Use two scripts.")
            self._lists["destroys"].append(check_buffer_name(need("name")))
            self._hurry = "hurry" in values
        elif verb == "jobdw" or "capacity" in values:
            self._reserve(need("capacity"), directive)

    def _reserve(self, text: str, directive: Directive) -> None:
        self._size += self._amount(text, directive)

    def _amount(self, text: str, directive: Directive) -> int:
        if re.fullmatch(r"\d+(n|nodes?)", text, re.IGNORECASE):
            remedy = "Give a size, such as 20G or 5G/node."
            raise JobyardError(f"{text} counts a DataWarp's nodes, which a pool lacks", remedy)
        size, per_node = parse_amount(text)
        return size + per_node * self._nodes[directive.component]

    def _transfers(self, verb: str, kind: str, need: Callable[[str], str]) -> list[BufferTransfer]:
        if kind not in (kinds := ("file", "directory", "list")):
            raise JobyardError(f"'{kind}' is not a type to stage", suggest(kind, kinds))
        if kind == "list":
            pairs = _read_list(self._outside(need("source")))
        else:
            pairs = [(need("source"), need("destination"))]
        if verb == "stage_in":
            return [BufferTransfer(self._outside(source), inside) for source, inside in pairs]
        return [BufferTransfer(inside, self._outside(destination)) for inside, destination in pairs]

    def _outside(self, path: str) -> str:
        if path[0] == "$":  # it would make a folder of that very name
            remedy = "Only the end in the buffer takes one. Write the path out, or use %u or %d."
            raise JobyardError(f"'{path}' starts with a variable", remedy)
        return path if "://" in path else os.path.join(self._folder, path)


def _read_list(path: str) -> list[tuple[str, str]]:
    pairs = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if (words := line.split()) and words[0][0] != "#":
            if len(words) != 2:
                remedy = "Give a source and a destination."
                raise JobyardError("this is not a pair of paths", remedy, f"{path}:{number}")
            pairs.append((words[0], words[1]))
    return pairs
