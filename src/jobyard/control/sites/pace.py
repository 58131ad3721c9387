"""When to ask a scheduler next. However urgent the questions, the gaps grow to the longest."""

from __future__ import annotations

from typing import Final

_FIRST_GAP: Final = 5.0
_FIRST_URGENT_GAP: Final = 1.0


class Pace:
    def __init__(self, longest: float) -> None:
        self.longest = longest
        self._last: float | None = None
        self._gap = min(_FIRST_GAP, longest)
        self._urgent_gap = min(_FIRST_URGENT_GAP, longest)

    def start(self, now: float) -> None:
        """There is nothing to learn from asking right after the first submission."""
        self._last = now if self._last is None else self._last

    def is_due(self, now: float, *, urgent: bool) -> bool:
        gap = min(self._gap, self._urgent_gap) if urgent else self._gap
        return self._last is None or now >= self._last + gap

    def asked(self, now: float, *, urgent: bool) -> None:
        if urgent:
            self._urgent_gap = min(self._urgent_gap * 1.5, self.longest)
        else:
            self.hurry()
        self._last, self._gap = now, min(self._gap * 3, self.longest)

    def hurry(self) -> None:
        self._urgent_gap = min(_FIRST_URGENT_GAP, self.longest)
