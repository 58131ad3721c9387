"""A rule's `input` or `output`: paths, lists, names and functions, ready to be filled in."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from jobyard.config.lists import flatten
from jobyard.formats.deciding import NotYetKnown
from jobyard.formats.paths import Marked, as_text
from jobyard.model.context import Names, Values
from jobyard.model.errors import JobyardError
from jobyard.model.files import normal_path
from jobyard.model.job import NOTHING
from jobyard.model.pattern import Pattern, escape_braces
from jobyard.system.text import plain


class PathList:
    """The paths of one `input` or `output`, with their names and marks.

    Each of `items` is text for a plain path, a `Pattern`, or a function of the wildcards.
    """

    __slots__ = ("_groups", "items", "marks", "names", "sizes")

    def __init__(self, value: object, *, literal: bool = False) -> None:
        self.items: list[Any] = []
        self.marks: list[int] = []
        self.sizes: dict[int, Any] = {}  # those that are declared, by place
        self.names: Names = NOTHING
        self._groups: list[tuple[str | None, int, bool]] = []  # name, end, is one path
        if isinstance(value, Mapping):
            names: dict[str, int | slice] = {}
            for name, group in value.items():
                if not isinstance(name, str) or not name.isidentifier():
                    raise JobyardError(f"{name!r} cannot name a path", "Use a Python identifier.")
                start = len(self.items)
                single = self._add(name, group, literal)
                names[name] = start if single else slice(start, len(self.items))
            self.names = names
        elif value is not None:
            self._add(None, value, literal)

    def _add(self, name: str | None, value: object, literal: bool) -> bool:
        given = flatten(value)
        for item in given:
            if type(item) is Marked and item.size is not None:
                self.sizes[len(self.marks)] = item.size
            self.marks.append(getattr(item, "marks", 0))
            if callable(item) and not literal:
                self.items.append(item)
                continue
            path = normal_path(as_text(item))
            if not literal and ("{" in path or "}" in path):
                pattern = Pattern(normal_path(getattr(item, "pattern", "") or path))
                self.items.append(pattern if pattern.names else pattern.literals[0])
            else:
                self.items.append(plain(path))
        single = len(given) == 1 and given[0] is value
        self._groups.append((name, len(self.items), single))
        return single

    @property
    def patterns(self) -> list[Pattern]:
        return [item for item in self.items if type(item) is Pattern]

    @property
    def has_functions(self) -> bool:
        return any(map(callable, self.items))

    def formats(self, wildcards: tuple[str, ...]) -> tuple[str, ...]:
        """The paths as format strings, or as they are if the rule has no wildcards."""
        literal = escape_braces if wildcards else str
        return tuple(
            item.format_string(wildcards) if type(item) is Pattern else literal(item)
            for item in self.items
            if not callable(item)
        )

    def outline(self) -> list[object]:
        """The functions, texts and names that the rule's fingerprint describes."""
        return [*(getattr(item, "text", item) for item in self.items), self._groups]

    def known_so_far(self, wildcards: Values) -> list[str]:
        """The paths, but for those of functions that must wait for another job."""
        paths: list[str] = []
        for item in self.items:
            with contextlib.suppress(NotYetKnown):
                paths += _paths_of(item, wildcards)
        return paths

    def evaluate(self, wildcards: Values) -> tuple[tuple[str, ...], Names]:
        """One job's paths and their names. With functions, both may differ from job to job."""
        paths: list[str] = []
        names: dict[str, int | slice] = {}
        start = 0
        for name, end, single in self._groups:
            first = len(paths)
            for item in self.items[start:end]:
                if callable(item):
                    value = item(wildcards)
                    found = PathList([value] if value is None else value, literal=True)
                    names |= {key: _shift(at, len(paths)) for key, at in found.names.items()}
                    single = single and [one for _, _, one in found._groups] == [True]
                    paths += found.items
                else:
                    paths += _paths_of(item, wildcards)
            if name:
                names[name] = first if single else slice(first, len(paths))
            start = end
        return tuple(paths), names


def _paths_of(item: Any, wildcards: Values) -> list[str]:
    if callable(item):
        return PathList(item(wildcards), literal=True).items
    if type(item) is Pattern:
        return [item.format_string(list(wildcards)).format(*dict.values(wildcards))]
    return [item]


def _shift(place: int | slice, by: int) -> int | slice:
    return slice(place.start + by, place.stop + by) if isinstance(place, slice) else place + by
