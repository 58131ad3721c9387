"""Let a rule's functions of the wildcards look at what an earlier job made."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import ClassVar

from jobyard.model.errors import JobyardError


class NotYetKnown(BaseException):
    """Stops a function that asked too early. It passes the user's own `except Exception`."""


class Consultation:
    """Records which outputs one job's functions ask for, while they are called."""

    _current: ClassVar[Consultation | None] = None

    def __init__(self, ready: Container[str]) -> None:
        self.asked: dict[str, None] = {}
        self._ready = ready

    def __enter__(self) -> Consultation:
        Consultation._current = self
        return self

    def __exit__(self, *_: object) -> None:
        Consultation._current = None

    @classmethod
    def ask_for(cls, paths: Sequence[str]) -> None:
        if (current := cls._current) is None:
            raise JobyardError(
                "outputs_of() was called outside a function of the wildcards",
                "Call it in a function that is given to a rule as its input or params.",
            )
        current.asked.update(dict.fromkeys(paths))
        if not all(path in current._ready for path in paths):
            raise NotYetKnown
