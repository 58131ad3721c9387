"""What a script's directives ask for, whichever scheduler they were written for."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from msgspec import Struct

from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources
from jobyard.system.text import retyping

LARGEST_ARRAY: Final = 4_000_001  # the most that Slurm can be set to allow
_TOLD_TO_THE_JOB: Final = ("account", "partition", "qos", "reservation")


class Option(Struct, frozen=True):
    name: str  # the long one, where it is known
    value: str | None
    place: str

    @property
    def text(self) -> str:
        if self.value is None:
            raise JobyardError(f"{self.flag} needs a value", "Give one.", self.place)
        return self.value

    @property
    def flag(self) -> str:
        return f"-{self.name}" if len(self.name) == 1 else f"--{self.name}"

    def refusal(self, remedy: str) -> JobyardError:
        return JobyardError(f"Jobyard cannot carry out {self.flag}", remedy, self.place)

    def words(self) -> list[str]:
        if self.value is None:
            return [self.flag]
        return [self.flag, self.value] if len(self.name) == 1 else [f"{self.flag}={self.value}"]


class Signal(Struct, frozen=True):
    """The warning that a job gets before its time limit."""

    name: str  # without SIG
    before: int  # seconds
    to_script: bool = True  # or else to its steps
    asks_slurm: bool = False  # only Slurm knows the limit


class ScriptRequest(Struct):
    """A script's resources, array, streams and environment, and the options left for its site."""

    scheduler: str  # the back end whose dialect it is
    resources: Resources = Resources()
    name: str = ""
    tasks: Sequence[int] = ()  # none unless it is an array
    at_once: int = 0
    rows: Sequence[Sequence[str]] = ()  # arguments for each task, if any has some
    counts_tasks: bool = True  # it has one node, or says how many MPI ranks it has
    folder: str = ""
    streams: dict[str, str] = {}  # patterns for input, output and error
    append: bool = False
    signal: Signal | None = None
    hold: bool = False
    requeues: bool = True
    restart_code: int | None = None  # by which the script itself asks to start again
    exports: dict[str, str] = {}
    inherits: bool = True  # it gets all of the environment, and not just those `passed`
    passed: Sequence[str] = ()
    given: Sequence[str] = ()  # the options of the command line that may change its result
    site_options: dict[str, Any] = {}  # for a site with that back end
    harmless: list[Option] = []  # those that another site can do without
    native: list[Option] = []  # and those that it cannot

    def placement_variables(self) -> dict[str, str]:
        """The variables in which Slurm tells a job where its options have put it."""
        named = (one for one in self.harmless if one.name in _TOLD_TO_THE_JOB)
        return {f"SLURM_JOB_{one.name.upper()}": one.value or "" for one in named}


def read_options(text: str, place: str, short: Mapping[str, str]) -> Iterator[Option]:
    """The options on one line. `short` gives the long name for each letter."""
    try:
        words = shlex.split(text, comments=True)
    except ValueError:
        raise JobyardError("a quote or a backslash is left open", "Close it.", place) from None
    return options_among(words, place, short)


def options_among(given: Sequence[str], place: str, short: Mapping[str, str]) -> Iterator[Option]:
    words = list(reversed(given))
    while words:
        word = words.pop()
        if word.startswith("--") and len(word) > 2:
            name, has_value, value = word[2:].partition("=")
        elif word.startswith("-") and word[1:2].isalpha():
            name, has_value, value = short.get(word[1], word[1]), word[2:], word[2:]
        else:
            remedy = "Start it with two plain hyphens, and put no space around its =."
            raise JobyardError(f"'{word}' is not an option", retyping(word) or remedy, place)
        if not has_value and words and not words[-1].startswith("-"):
            has_value = value = words.pop()
        yield Option(name, value if has_value else None, place)


def check_array_size(size: int) -> None:
    if not 0 < size <= LARGEST_ARRAY:
        raise JobyardError(f"an array cannot have {size:,} tasks", f"Give 1 to {LARGEST_ARRAY:,}.")


def on_one_node(resources: Resources) -> Resources:
    """Add up the resources of a job's nodes and components, for one machine."""
    parts = resources, *resources.components
    cores = sum(part.nodes * part.cores for part in parts)
    return Resources(
        cores,
        sum(part.nodes * part.memory for part in parts),
        sum(part.nodes * part.gpus for part in parts),
        resources.time,
        resources.named,
        tasks=1 if resources.components else resources.nodes * resources.tasks,
    )
