"""Read the submit commands of one process. Those that nothing reads are left for HTCondor."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from functools import cache, cached_property, partial
from typing import Final, TypeVar

from jobyard.formats.htcondor import classads
from jobyard.formats.htcondor.macros import Macros
from jobyard.formats.htcondor.reading import placed, whole_number
from jobyard.model.delegation import MATCH_ATTRIBUTE
from jobyard.model.errors import JobyardError

T = TypeVar("T")
D = TypeVar("D")

SANDBOX: Final = "#CoNdOrScRaTcHdIr#"  # HTCondor's own stand-in for it, until the job starts
MATCHED: Final = f"#{MATCH_ATTRIBUTE}#"  # likewise, for one of `Commands.matches`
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
    "getenv": ("get_env",),
}
_HAS_ATTRIBUTE: Final = ("request_", "periodic_", "on_exit_", "deferral_", "allowed_")
_MATCH_TIME: Final = re.compile(r"\$\$\((?:\[([^]$]*)\]|([\w.]+)(?::([^()]*))?)\)")
_NUMBERS: Final = re.compile(r"\b(?:my\.)?(clusterid|procid)\b", re.I)
_EVALUATION: Final = 2000  # the cost of evaluating an expression, in characters read
_TRUTH: Final = {"t": True, "yes": True, "f": False, "no": False}
_IMAGES: Final = (
    *("container_image", "containerimage", "docker_image", "dockerimage"),
    *("my.containerimage", "my.dockerimage", "my.singularityimage"),
)
_READ_ON_NODE: Final = ("arguments", "environment", "shell")  # so a match can still change them
_OF_THE_JOB: Final = {"clusterid", "procid", "requestcpus", "requestmemory", "condorscratchdir"}


class Commands:
    """The commands of one process, with their macros expanded.

    A file is read before its site is known, so what a site must refuse is noted, not raised.
    """

    def __init__(self, macros: Macros, *, for_htcondor: bool = False) -> None:
        """With `for_htcondor`, URLs and the machine's attributes are left to HTCondor."""
        self.macros = macros
        self.for_htcondor = for_htcondor
        self.facts = {**classads.MACHINE, "CondorScratchDir": SANDBOX}  # for `$$(Attribute)`
        self.matches: list[str] = []  # each `$$(...)` that is left to HTCondor
        self.assumed: list[str] = []  # the attributes that the machine must share with this one
        self.differs_on_htcondor = False  # reading it `for_htcondor` would give something else
        self.refusal_on_htcondor: JobyardError | None = None
        self.refusal_elsewhere: JobyardError | None = None
        self._names = macros.names
        self._asked: set[str] = set()

    def place_of(self, key: str) -> str:
        definition = self.macros.definitions.get(key)
        return definition.place if definition else ""

    def refuse(self, name: str, problem: str, remedy: str) -> None:
        """Note that no site can run the job, because of this command."""
        error = self._error(name, problem, remedy)
        self.refusal_on_htcondor = self.refusal_on_htcondor or error
        self.refusal_elsewhere = self.refusal_elsewhere or error

    def require_htcondor(self, name: str, problem: str, remedy: str = "Remove it") -> None:
        """Note that only an HTCondor site can run the job, because of this command."""
        error = self._error(name, problem, f"{remedy}, or run the file with --on htcondor.")
        self.refusal_elsewhere = self.refusal_elsewhere or error

    def _error(self, name: str, problem: str, remedy: str) -> JobyardError:
        return JobyardError(problem, remedy, self.place_of(self.find(name) or name))

    @property
    def image_command(self) -> str:
        """The command that names a container, if one does. It is still passed on."""
        return next((key for key in _IMAGES if key in self._names and self._expanded(key)), "")

    def find(self, name: str) -> str | None:
        """The spelling under which the description has this command."""
        if self._names.isdisjoint(spellings := _spellings(name)):
            return None
        self._asked.update(spellings)
        return next(key for key in spellings if key in self._names)

    def read(self, name: str, reader: Callable[[str], T], default: D) -> T | D:
        """Parse a command's value with `reader`, or return the default if it has none."""
        if (key := self.find(name)) is None:
            return default
        try:
            text = self.macros.value(key).strip()
            if "$$" in text:
                text = _MATCH_TIME.sub(partial(self._at_match_time, name), text)
            return reader(text) if text else default
        except JobyardError as error:
            place = self.place_of(key)
            raise type(error)(f"{name}: {error.problem}", error.remedy, place) from None

    def text(self, name: str, default: str = "") -> str:
        return self.read(name, str, default)

    def parsed(self, name: str, reader: Callable[[str], T]) -> T:
        """Like `read`, with the reader's result for empty text as the default."""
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
    def own_attributes(self) -> dict[str, str]:
        """The job's `+Attribute` expressions, by their names as spelled."""
        own = ((key, one) for key, one in self.macros.definitions.items() if key.startswith("my."))
        return {one.name[3:]: text for key, one in own if (text := self._expanded(key))}

    @cached_property
    def attributes(self) -> dict[str, str]:
        """The job's `+Attribute` expressions, by their names in lower case."""
        return {name.lower(): text for name, text in self.own_attributes.items()}

    def others(self) -> dict[str, str]:
        """The macros that have not been asked for as commands, by their names as spelled."""
        names = {key: one.name for key, one in self.macros.definitions.items()}
        names |= {key: key for key in self.macros.variables if key not in names}
        left = ((names[key], self._expanded(key)) for key in names if key not in self._asked)
        return {name: " ".join(text.split("\n")) for name, text in left if text}

    def _expanded(self, key: str) -> str:
        with placed(self.place_of(key)):
            return self.macros.value(key).strip()

    def _at_match_time(self, name: str, match: re.Match[str]) -> str:
        """Fill in `$$(Attribute)`. Unless HTCondor does it, this machine stands for the node."""
        self.macros.reader.spend(_EVALUATION)
        ids = {one: whole_number(self.macros.value(one)) for one in ("clusterid", "procid")}
        source = match[1] or match[2] or ""
        expression = classads.Expression(re.sub(r"(?i)\btarget\.", "", source), self.attributes)
        value = expression.value(self.facts | ids)
        text = match[3] if value is None else classads.as_text(value)
        unknown = f"{match[0]} is not known before a machine is chosen"
        if text is None and name not in _READ_ON_NODE:
            raise JobyardError(unknown, "Use it only in `arguments` and `environment`.")
        if text is None:
            self.require_htcondor(name, unknown, "Give it a default, as in $$(Name:value)")
            text = match[0]
        self.macros.reader.spend(len(text))
        if not (of_machine := expression.names - _OF_THE_JOB - self.attributes.keys()):
            return text
        if name not in _READ_ON_NODE:
            self.assumed += (one for one in classads.MACHINE if one.lower() in of_machine)
            if value is None:
                error = self._error(name, unknown, "Use it only in `arguments` and `environment`.")
                self.refusal_on_htcondor = self.refusal_on_htcondor or error
            return text
        self.differs_on_htcondor = True
        if not self.for_htcondor or SANDBOX in text:
            return text
        # HTCondor has other numbers for the job.
        self.matches.append(_NUMBERS.sub(lambda name: str(ids[name[1].lower()]), match[0]))
        return MATCHED.format(len(self.matches) - 1)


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
