"""Find the outputs that a path overlaps, whichever run has named them, and however."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from jobyard.model.files import folders_above
from jobyard.system.names import Names


class OutputIndex:
    """Outputs by their real names. They are resolved only once something is looked up."""

    def __init__(self) -> None:
        self._new: list[Iterable[str]] = []
        self._known: set[str] = set()
        self._at: defaultdict[str, list[str]] = defaultdict(list)
        self._below: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, outputs: Iterable[str]) -> None:
        self._new.append(outputs)

    def overlapping(self, path: str, names: Names, *, is_read: bool) -> list[str]:
        """List the outputs that are this file, hold it or lie in it.

        A link is followed if it `is_read`. One that is written is replaced.
        """
        while self._new:
            for output in self._new.pop():
                self._place(output, names)
        found: list[str] = []
        for real in (path, *names.further(path)) if is_read else (names.entry(path),):
            holders = (self._at.get(place, ()) for place in (real, *folders_above(real)))
            found += chain(*holders, self._below.get(real, ()))
        return found

    def _place(self, output: str, names: Names) -> None:
        if output not in self._known:
            self._known.add(output)
            self._at[real := names.entry(output)].append(output)
            for folder in folders_above(real):
                self._below[folder].append(output)
