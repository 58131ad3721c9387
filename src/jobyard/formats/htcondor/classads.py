"""ClassAd expressions. Only one that is more than a literal needs the `htcondor` package."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Final

from jobyard.formats.htcondor.reading import whole_number
from jobyard.model.errors import JobyardError

Value = bool | int | float | str | None  # None for undefined, and for an error

_LONGEST: Final = 10_000  # the library recurses, and would crash on a much longer one
_MOST_NESTING: Final = 100
_STRING: Final = r'"(?:[^"\\]|\\.)*+"'
_REWRITTEN: Final = re.compile(rf"({_STRING})|\b(time\s*\(\s*\))|\bmy\.", re.I)
_TOKEN: Final = re.compile(rf"{_STRING}|[A-Za-z_]\w*|[][(){{}};]")
_SYSTEM: Final = os.uname()
MACHINE: Final[Mapping[str, Value]] = {
    "OpSys": {"Darwin": "macOS"}.get(_SYSTEM.sysname, _SYSTEM.sysname.upper()),
    "Arch": {"x86_64": "X86_64"}.get(_SYSTEM.machine, _SYSTEM.machine),
}


class Expression:
    """A ClassAd expression that can be evaluated against a job's attributes."""

    def __init__(self, text: str, attributes: Mapping[str, str] | None = None) -> None:
        """`attributes` are the job's own, as expressions, by their names in lower case."""
        self._literal = _literal(text)
        self._ad = None
        self.names: set[str] = set()  # in lower case, also those that it uses through attributes
        if self._literal is None:
            self._tree, names = _parse(text)
            self._ad = _library().ClassAd()
            self._follow(list(names), attributes or {})

    def _follow(self, names: list[str], attributes: Mapping[str, str]) -> None:
        """Add the attributes that it uses to its ad, up to a limit on their total size.

        Every use counts, because the library evaluates an attribute afresh at each.
        """
        assert self._ad is not None
        size = 0
        while names:
            self.names.add(name := names.pop())
            if name in attributes:
                if (size := size + len(attributes[name]) + 10) > _LONGEST:
                    problem = f"the attribute {name} refers to itself, or to too many others"
                    raise JobyardError(problem, "Simplify it.")
                self._ad[name], more = _parse(attributes[name])
                names += more

    def value(self, facts: Mapping[str, Value]) -> Value:
        if self._ad is None:
            return self._literal
        undefined = _library().Value.Undefined
        given = {"currenttime": int(time.time())} | {k.lower(): v for k, v in facts.items()}
        for name in self.names & given.keys():
            self._ad[name] = undefined if given[name] is None else given[name]
        try:
            result = self._tree.eval(self._ad)
        except (_library().ClassAdException, ValueError, OverflowError):
            return None
        return result if type(result) in (bool, int, float, str) else None

    def holds(self, facts: Mapping[str, Value]) -> bool | None:
        result = self.value(facts)
        return None if result is None or isinstance(result, str) else bool(result)


def number(text: str, facts: Mapping[str, Value] | None = None) -> float:
    value = Expression(text).value(facts or {})
    if value is None or isinstance(value, str) or not abs(value) < 2**63:
        raise JobyardError(f"{text[:200]!r} is not a number", "Give one, or an expression.")
    return value


def as_text(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def _literal(text: str) -> Value:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?\d{1,18}\.\d{0,30}", text, re.ASCII):
        return float(text)
    return text[1:-1] if re.fullmatch(r'"[^"\\]*"', text) else whole_number(text)


@lru_cache(maxsize=256)
def _parse(text: str) -> tuple[Any, tuple[str, ...]]:
    """Parse an expression, and return it with the names that it uses.

    `time()` becomes an attribute, so that a policy can be asked about the future. `MY.` is dropped,
    because the library knows it only while it matches two ads.
    """
    if len(text) > _LONGEST:
        raise JobyardError(f"an expression has over {_LONGEST:,} characters", "Shorten it.")
    source = _REWRITTEN.sub(lambda match: "CurrentTime" if match[2] else match[1] or "", text)
    tokens = [token.lower() for token in _TOKEN.findall(source) if token[0] != '"']
    if ";" in tokens or "eval" in tokens:  # with either, a short one can take for ever
        raise JobyardError("Jobyard evaluates no records, and no eval()", "Use attributes.")
    depth = 0
    for token in tokens:
        if (depth := depth + (token in "([{") - (token in ")]}")) > _MOST_NESTING:
            raise JobyardError(f"an expression is nested over {_MOST_NESTING} deep", "Simplify it.")
    library = _library()
    try:
        return library.ExprTree(source), tuple(token for token in tokens if token.isidentifier())
    except (library.ClassAdException, ValueError, KeyError):
        problem = f"{text[:200]!r} is not a ClassAd expression"
        raise JobyardError(problem, "Check its operators, quotes and brackets.") from None


def _library() -> Any:
    try:
        import classad2
    except ImportError:
        raise JobyardError(
            "this needs ClassAd expressions, and the `htcondor` package is not installed",
            "Install Jobyard with its `htcondor` extra, or run `pip install htcondor`.",
        ) from None
    return classad2
