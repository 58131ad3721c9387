"""Shell commands with placeholders."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any, Final

from msgspec import Struct

from jobyard.formats.shell_syntax import Piece, Quoter, scan
from jobyard.model.context import Names
from jobyard.model.errors import JobyardError, closest, count, suggest
from jobyard.model.job import Job, Setting
from jobyard.model.pattern import escape_braces
from jobyard.model.references import References
from jobyard.model.units import MIB
from jobyard.plan.references.per_job import CommandReferences
from jobyard.plan.references.shell import shell_references

_Getter = Callable[[Job, Setting], str]

_BODY: Final = r"(?P<head>[A-Za-z_]\w*)(?P<path>(?:\.[\w-]+|\[[^\]{}\s]+\])*)(?::(?P<flag>[\w.]+))?"
_PLACEHOLDER: Final = re.compile(rf"(?<!\$)(?P<twice>\{{)?\{{{_BODY}\}}(?(twice)\}})")
_STEP: Final = re.compile(r"\.([\w-]+)|\[['\"]?(.+?)['\"]?\]")
_SETTINGS: Final[dict[str, Callable[[Setting], object]]] = {
    "cores": lambda setting: setting.resources.cores,
    "memory_mb": lambda setting: setting.resources.memory // MIB,
    "attempt": lambda setting: setting.attempt,
    "scratch": lambda setting: setting.scratch,
    "checkpoint": lambda setting: setting.checkpoint,
}
_HEADS: Final = ("input", "output", "wildcards", "params", *_SETTINGS)
_NOT_IN_RECIPE: Final = ("log", *_SETTINGS)
_ELSEWHERE: Final = {
    "threads": "cores",
    "mem_mb": "memory_mb",
    "resources": "memory_mb",
    "tmpdir": "scratch",
    "log": "log",  # not among the heads, as too many words nearly match it
    "config": "params.NAME",
}


class Details(Struct, gc=False):
    """The names of a job's inputs and outputs, and its parameters. Most rules' jobs share one."""

    inputs: Names
    outputs: Names
    params: Mapping[str, Any]
    described: dict[str, str]  # the parameters, as the fingerprint holds them


class Template:
    def __init__(self, command: str, wildcards: tuple[str, ...], params: tuple[str, ...]) -> None:
        self.heads: set[str] = set()
        self.buffers: set[str] = set()
        self.has_raw = False  # some value is taken as shell code
        self._command = command
        self._wildcards = wildcards
        self._params = params
        self._getters: list[_Getter] = []
        self._recipe_getters: list[_Getter] = []
        self._format = self._recipe_format = ""
        for piece in scan(command, _PLACEHOLDER):
            self._add(piece)
        self._recipe_format = self._recipe_format.strip()

    def render(self, job: Job, setting: Setting) -> str:
        return self._format.format(*[get(job, setting) for get in self._getters])

    def recipe(self, job: Job, setting: Setting) -> str:
        """The command without comments, and with resources left as placeholders."""
        return self._recipe_format.format(*[get(job, setting) for get in self._recipe_getters])

    def references(self, job: Job, setting: Setting) -> References:
        def fill(word: str) -> str:
            try:
                return _compiled(word, self._wildcards, self._params).render(job, setting)
            except JobyardError:  # out of its quotes, it is no longer what it was
                return ""

        found = self._references
        return found.filled(fill) if found.varies else found.fixed

    @cached_property
    def _references(self) -> CommandReferences:
        return CommandReferences(shell_references(self._command))

    def _add(self, piece: Piece) -> None:
        match, text = piece.match, piece.text
        if match and not match["twice"] and text.startswith("{buffer."):
            self.buffers.add(name := match["path"][1:])
            quote = str if match["flag"] else piece.quoter
            self._getters.append(lambda _, setting: quote(dict(setting.buffers).get(name, name)))
            self._format += "{}"
            self._recipe_format += escape_braces(text)
            return
        if match and not match["twice"] and match["head"] in (*_HEADS, "log"):
            self.heads.add(match["head"])
            self.has_raw |= bool(match["flag"])
            getter = self._getter(match, piece.quoter)
            self._getters.append(getter)
            self._format += "{}"
            if match["head"] in _NOT_IN_RECIPE:
                self._recipe_format += escape_braces(text)
            else:
                self._recipe_getters.append(getter)
                self._recipe_format += "{}"
            return
        if match and (meant := self._meaning(match["head"])):
            if not match["twice"]:
                raise JobyardError(
                    f"{text} is not a placeholder",
                    f"Did you mean {{{meant}}}? To keep it as it is, write {{{text}}}.",
                )
            text = text[1:-1]
        self._format += escape_braces(text)
        self._recipe_format += "" if piece.comment else escape_braces(text)

    def _meaning(self, word: str) -> str | None:
        if word in self._wildcards:
            return f"wildcards.{word}"
        if word in self._params:
            return f"params.{word}"
        alike = [head for head in _HEADS if head[0] == word[0].lower()]
        return _ELSEWHERE.get(word) or closest(word, alike, 0.8)

    def _getter(self, match: re.Match[str], quoter: Quoter) -> _Getter:
        head, text = match["head"], match[0]
        steps = [name or key for name, key in _STEP.findall(match["path"])]
        if match["flag"] not in (None, "raw"):
            raise JobyardError(
                f"{text} has an unknown flag",
                "The only one is :raw, which turns quoting off. Format values in params.",
            )
        quoter = str if match["flag"] else quoter
        if head in _SETTINGS:
            if steps:
                raise JobyardError(f"{text} is not a placeholder", f"Write {{{head}}}.")
            read = _SETTINGS[head]
            return lambda job, setting: quoter(str(read(setting)))
        if head in ("input", "output", "log"):
            return _path_getter(head, steps, quoter, text)
        if not steps:
            raise JobyardError(f"{text} needs a name", f"Write {{{head}.NAME}}.")
        if head == "params":
            return lambda job, _: _words(_select(job.details.params, steps, text), quoter)
        if len(steps) > 1 or steps[0] not in self._wildcards:
            raise JobyardError(f"{text} is not a wildcard", suggest(steps[0], self._wildcards))
        index = self._wildcards.index(steps[0])
        return lambda job, _: quoter(job.wildcards[index])


_compiled: Final = lru_cache(maxsize=256)(Template)  # many explicit jobs may share one command


def compile_command(
    command: str, wildcards: tuple[str, ...], params: tuple[str, ...]
) -> Template | str:
    """Prepare a command for filling in.

    A command with nothing to replace or leave out is returned as text.
    """
    command = (textwrap.dedent(command) if "\n" in command else command).strip()
    return _compiled(command, wildcards, params) if "{" in command or "#" in command else command


def _path_getter(head: str, steps: list[str], quoter: Quoter, text: str) -> _Getter:
    def words(paths: tuple[str, ...]) -> str:
        # A leading dash would make the path an option.
        if len(paths) == 1 and paths[0][0] != "-":
            return quoter(paths[0])
        return " ".join([quoter("./" + path if path[0] == "-" else path) for path in paths])

    def some(job: Job, _: Setting) -> str:
        if head == "log":
            paths, names = job.rule.logs(job), job.rule.log_names
        else:
            paths, names = getattr(job, head + "s"), getattr(job.details, head + "s")
        for step in steps:
            if step in names:
                chosen = names[step]
                paths = paths[chosen] if isinstance(chosen, slice) else (paths[chosen],)
            else:
                paths = (_select(paths, [step], text, names),)
            names = {}
        return words(paths)

    if steps or head == "log":
        return some
    if head == "input":
        return lambda job, _: words(job.inputs)
    return lambda job, _: words(job.outputs)


def _select(value: Any, steps: list[str], text: str, names: Mapping[str, Any] | None = None) -> Any:
    for step in steps:
        if isinstance(value, Mapping):
            if step not in value:
                raise JobyardError(f"{text} has no value", suggest(step, map(str, value)))
            value = value[step]
        elif isinstance(value, list | tuple) and re.fullmatch(r"-?\d{1,9}", step):
            if not -len(value) <= int(step) < len(value):
                remedy = f"It has {count(len(value), 'item')}, counted from 0."
                raise JobyardError(f"{text} is out of range", remedy)
            value = value[int(step)]
        else:
            raise JobyardError(f"{text} has no value", suggest(step, names or ()))
    return value


def _words(value: object, quoter: Quoter) -> str:
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | range):
        return " ".join(_words(item, quoter) for item in value)
    return quoter(os.fspath(value) if isinstance(value, os.PathLike) else str(value))
