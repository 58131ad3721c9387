"""The submit commands of one process. Whichever of them nothing asks for is HTCondor's alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from functools import cache, cached_property
from typing import Final, TypeVar

from jobyard.formats.htcondor import classads
from jobyard.formats.htcondor.macros import Definition, Macros
from jobyard.formats.htcondor.reading import whole_number
from jobyard.model.errors import JobyardError

T = TypeVar("T")
D = TypeVar("D")

SANDBOX: Final = "#CoNdOrScRaTcHdIr#"  # HTCondor's own stand-in for it, until the job starts
# Besides these, most commands can be written as their attribute is: PeriodicHold, +PeriodicHold.
_SYNONYMS: Final = {
    "arguments": ("args",),
    "environment": ("env",),
    "initialdir": ("initial_dir", "iwd"),
    "input": ("stdin",),
    "output": ("stdout",),
    "error": ("stderr",),
    "log": ("userlog",),
    "priority": ("prio",),
}
_HAS_ATTRIBUTE: Final = ("request_", "periodic_", "on_exit_", "deferral_", "allowed_")
_MATCH_TIME: Final = re.compile(r"\$\$\((?:\[([^]$]*)\]|([\w.]+)(?::([^()]*))?)\)")
_EVALUATION: Final = 2000  # what one costs, as if in characters
_TRUTH: Final = {"t": True, "yes": True, "f": False, "no": False}
# These are commands even where a file also uses them as macros.
_ALWAYS_COMMANDS: Final = re.compile(r"my\..*|request_.*|requirements|rank|\w+_image|accounting_.*")


class Commands:
    def __init__(self, macros: Macros) -> None:
        self.macros = macros
        self.facts = {**classads.MACHINE, "CondorScratchDir": SANDBOX}  # for `$$(Attribute)`
        self._names = macros.names
        self._asked: set[str] = set()

    def find(self, name: str) -> str | None:
        """The spelling under which the description has this command."""
        if self._names.isdisjoint(spellings := _spellings(name)):
            return None
        self._asked.update(spellings)
        return next(key for key in spellings if key in self._names)

    def read(self, name: str, reader: Callable[[str], T], default: D) -> T | D:
        if (key := self.find(name)) is None:
            return default
        try:
            text = self.macros.value(key).strip()
            return reader(_MATCH_TIME.sub(self._at_match_time, text)) if text else default
        except JobyardError as error:
            definition = self.macros.definitions.get(key)
            place = definition.place if definition else ""
            raise type(error)(f"{name}: {error.problem}", error.remedy, place) from None

    def text(self, name: str, default: str = "") -> str:
        return self.read(name, str, default)

    def parsed(self, name: str, reader: Callable[[str], T]) -> T:
        """For a reader that also knows what no text means."""
        return self.read(name, reader, reader(""))

    def switch(self, name: str, default: bool = False) -> bool:
        return self.read(name, truth, default)

    def number(self, name: str) -> int | None:
        return self.read(name, lambda text: int(classads.number(text)), None)

    def choice(self, name: str, choices: Collection[str]) -> str:
        def chosen(text: str) -> str:
            if (word := text.strip('"').lower()) not in choices:
                raise JobyardError(f"Jobyard cannot do {text!r}", f"Give {', '.join(choices)}.")
            return word

        return self.read(name, chosen, "")

    def expression(self, name: str) -> classads.Expression | None:
        return self.read(name, lambda text: classads.Expression(text, self.attributes), None)

    @cached_property
    def attributes(self) -> dict[str, str]:
        """The job's own, as expressions."""
        own = (one for key, one in self.macros.definitions.items() if key.startswith("my."))
        return {one.name[3:].lower(): text for one in own if (text := self._expanded(one))}

    def others(self, variables: Collection[str]) -> dict[str, str]:
        """The commands that have not been asked for. `variables` are known to be none."""
        left = {
            key: (one.name, self._expanded(one))
            for key, one in self.macros.definitions.items()
            if key not in self._asked
        }
        return {
            name: " ".join(text.split("\n"))
            for key, (name, text) in left.items()
            if text
            and (
                _ALWAYS_COMMANDS.fullmatch(key)
                or not (key in variables or key in self.macros.referenced)
            )
        }

    def _expanded(self, definition: Definition) -> str:
        try:
            return self.macros.value(definition.name.lower()).strip()
        except JobyardError as error:
            raise error.at(definition.place) from None

    def _at_match_time(self, match: re.Match[str]) -> str:
        """`$$(Attribute)`. The machine is not known yet, so it is taken to be like this one."""
        self.macros.reader.spend(_EVALUATION)
        ids = {name: whole_number(self.macros.value(name)) for name in ("clusterid", "procid")}
        text = re.sub(r"(?i)\btarget\.", "", match[1] or match[2] or "")
        value = classads.Expression(text, self.attributes).value(self.facts | ids)
        if value is None and match[3] is None:
            remedy = "Give it a default, as in $$(Name:value)."
            raise JobyardError(f"{match[0]} is not known before a machine is chosen", remedy)
        self.macros.reader.spend(
            len(text := match[3] if value is None else classads.as_text(value))
        )
        return text


@cache
def _spellings(name: str) -> tuple[str, ...]:
    joined = name.replace("_", "")
    attribute = (f"my.{joined}",) if name.startswith(_HAS_ATTRIBUTE) else ()
    return name, joined, *_SYNONYMS.get(name, ()), *attribute


def truth(text: str) -> bool:
    value = _TRUTH[text.lower()] if text.lower() in _TRUTH else classads.Expression(text).holds({})
    if value is None:
        raise JobyardError(f"{text[:200]!r} is neither true nor false", "Give one of them.")
    return value
