"""The error that users see."""

from __future__ import annotations

from collections.abc import Iterable


class JobyardError(Exception):
    """Bad input or usage: what is wrong, where, and what to do about it."""

    def __init__(self, problem: str, remedy: str = "", place: str = "") -> None:
        super().__init__(problem, remedy, place)
        self.problem = problem
        self.remedy = remedy
        self.place = place

    def at(self, place: str) -> JobyardError:
        """This error, placed. A place that is already known is the more exact one and stays."""
        return JobyardError(self.problem, self.remedy, self.place or place)

    def __str__(self) -> str:
        located = f"{self.place}: {self.problem}" if self.place else self.problem
        return f"{located}\n  {self.remedy}" if self.remedy else located


class CallFailed(JobyardError):
    """A call of an `Executor` has ended without returning or raising."""


def closest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    from difflib import get_close_matches

    by_lower = {name.lower(): name for name in known}
    matches = get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The name of which `word` is surely a slip. Names that differ only in numbers are not."""
    digitless = str.maketrans("", "", "0123456789")
    others = (name for name in known if name.translate(digitless) != word.translate(digitless))
    return closest(word, others, cutoff=0.75)


def suggest(word: str, known: Iterable[str]) -> str:
    """A remedy for a name that is not among `known`."""
    names = list(known)
    if match := closest(word, names):
        return f"Did you mean '{match}'?"
    return f"Choose from: {abridge(names, 40)}." if names else "None is defined."


def abridge(names: Iterable[str], most: int = 3) -> str:
    items = list(names)
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
