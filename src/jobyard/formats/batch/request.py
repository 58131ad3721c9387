"""What a script's directives ask for, whichever scheduler they were written for."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from msgspec import Struct

from jobyard.formats.text import retyping
from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources

LARGEST_ARRAY: Final = 4_000_001  # the most that Slurm can be set to allow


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

    def words(self) -> list[str]:
        if self.value is None:
            return [self.flag]
        return [self.flag, self.value] if len(self.name) == 1 else [f"{self.flag}={self.value}"]


class Request(Struct):
    scheduler: str  # the back end whose dialect it is
    resources: Resources = Resources()
    name: str = ""
    tasks: Sequence[int] = ()  # none unless it is an array
    at_once: int = 0
    arguments: Sequence[Sequence[str]] = ()  # for each task, if any has some
    folder: str = ""
    streams: dict[str, str] = {}  # patterns for input, output and error
    append: bool = False
    warning: tuple[str, int] | None = None  # a signal for the script, and seconds before its limit
    exports: dict[str, str] = {}
    site_options: dict[str, Any] = {}  # for a site with that back end
    foreign: list[Option] = []  # those that mean nothing to another
    ignored: list[Option] = []  # and those that Jobyard can honour nowhere


def read_options(text: str, place: str, short: Mapping[str, str]) -> Iterator[Option]:
    """The options on one line. `short` gives the long name for each letter."""
    try:
        words = shlex.split(text, comments=True)[::-1]
    except ValueError:
        raise JobyardError("a quote or a backslash is left open", "Close it.", place) from None
    while words:
        word = words.pop()
        if word.startswith("--") and len(word) > 2:
            name, given, value = word[2:].partition("=")
        elif word.startswith("-") and word[1:2].isalpha():
            name, given, value = short.get(word[1], word[1]), word[2:], word[2:]
        else:
            remedy = "Start it with two plain hyphens, and put no space around its =."
            raise JobyardError(f"'{word}' is not an option", retyping(word) or remedy, place)
        if not given and words and not words[-1].startswith("-"):
            given = value = words.pop()
        yield Option(name, value if given else None, place)


def check_array_size(size: int) -> None:
    if not 0 < size <= LARGEST_ARRAY:
        raise JobyardError(f"an array cannot have {size:,} tasks", f"Give 1 to {LARGEST_ARRAY:,}.")


def on_one_node(resources: Resources) -> Resources:
    """All that a job's nodes and components have between them."""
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
