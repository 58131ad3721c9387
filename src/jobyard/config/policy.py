"""Policies as users write them, in a rule, a workflow or `jobyard.toml`."""

from __future__ import annotations

import datetime
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from jobyard.config.lists import flatten
from jobyard.config.resources import memory_size, time_limit, whole_number
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.outcome import Cause
from jobyard.model.policy import Action, Checkpoint, ExitClause, PeriodicClause
from jobyard.model.units import parse_duration

_AT_EXIT: Final = (Action.DONE, Action.RETRY, Action.HOLD, Action.REMOVE, Action.FAIL)
_MEASURES: Final = {
    Action.HOLD: ("idle", "running", "starts"),
    Action.RELEASE: ("held",),
    Action.REMOVE: ("idle", "running", "held", "starts"),
}


def read_policy(settings: Mapping[str, object]) -> dict[str, Any]:
    """Parse the settings that are given into fields of `Policy`."""
    fields = {}
    for name, value in settings.items():
        name = _choice(name, READERS, "policy setting")
        try:
            if value is not None:
                fields[name] = READERS[name](value)
        except JobyardError as error:
            raise JobyardError(f"{name}: {error.problem}", error.remedy) from None
    return fields


def _choice(word: object, known: Iterable[str], noun: str) -> str:
    name = str(word).strip().lower().replace("-", "_").replace(" ", "_")
    if name not in known:
        raise JobyardError(f"{word!r} is not a known {noun}", suggest(name, map(str, known)))
    return name


def _table(value: object, example: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise JobyardError(f"{value!r} is not a table", f"Write it like {example}.")
    return value


def _exit_code(value: object) -> int:
    if (code := whole_number(value)) > 255:
        raise JobyardError(f"{code} is not an exit code", "They go from 0 to 255.")
    return code


def _exit_codes(value: object) -> frozenset[int]:
    return frozenset(map(_exit_code, flatten(value)))


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise JobyardError(f"{value!r} is not true or false", "Give one, without quotes.")
    return value


def _exit_clauses(value: object) -> tuple[ExitClause, ...]:
    clauses = []
    for keys, word in _table(value, '{"out_of_time": "hold", 75: "retry"}').items():
        action = Action(_choice(word, _AT_EXIT, "action"))
        for key in flatten(keys):
            if isinstance(key, str) and not key.isdecimal():
                when: Any = Cause(_choice(key, list(Cause), "cause"))
            else:
                when = key if callable(key) else _exit_code(key)
            if when is Cause.MISSING_OUTPUT and action is Action.DONE:
                raise JobyardError(
                    "a job without its outputs cannot be done", "Choose another action."
                )
            clauses.append(ExitClause(when, action))
    return tuple(clauses)


def _periodic_clauses(value: object) -> tuple[PeriodicClause, ...]:
    clauses = []
    for word, limits in _table(value, '{"hold": {"idle": "4h"}}').items():
        action = Action(_choice(word, _MEASURES, "action"))
        for key, limit in _table(limits, '{"idle": "4h"}').items():
            measure = _choice(key, _MEASURES[action], f"measure for {action}")
            amount = whole_number(limit, 1) if measure == "starts" else parse_duration(limit)
            clauses.append(PeriodicClause(action, measure, amount))
    return tuple(clauses)


def read_moment(value: object) -> float:
    """Parse a date and time into seconds since the epoch. A time with no zone is local."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e11:
        return float(value)
    try:
        return datetime.datetime.fromisoformat(str(value).strip()).timestamp()
    except (ValueError, OverflowError):
        raise JobyardError(
            f"{value!r} is not a date and time",
            "Give a datetime, text like 2031-05-17 22:00, or seconds since the epoch.",
        ) from None


def _signal(value: object) -> str:
    names = [each.name[3:].lower() for each in signal.Signals]
    catchable = [name for name in names if name not in ("kill", "stop")]
    name = str(getattr(value, "name", value)).lower().removeprefix("sig")
    return "SIG" + _choice(name, catchable, "signal that a job can catch").upper()


def _checkpoint(value: object) -> Checkpoint | None:
    if isinstance(value, bool):
        return Checkpoint() if value else None
    readers: dict[str, Callable[[object], Any]] = {
        "exit_code": lambda code: _exit_code(whole_number(code, 1)),
        "signal": _signal,
        "before": parse_duration,
    }
    given = _table(value, 'True, or {"exit_code": 85, "signal": "USR1", "before": "1m"}')
    named = {_choice(key, readers, "setting"): setting for key, setting in given.items()}
    return Checkpoint(**{name: readers[name](setting) for name, setting in named.items()})


READERS: Final[Mapping[str, Callable[[object], object]]] = {
    "retries": whole_number,
    "backoff": parse_duration,
    "max_backoff": parse_duration,
    "success_codes": _exit_codes,
    "stop_codes": _exit_codes,
    "on_exit": _exit_clauses,
    "on_failure": lambda word: Action(_choice(word, _AT_EXIT[2:], "action")),
    "enforce_memory": _switch,
    "max_memory": memory_size,
    "max_time": time_limit,
    "max_starts": lambda value: whole_number(value, 1),
    "periodic": _periodic_clauses,
    "not_before": read_moment,
    "start_window": parse_duration,
    "checkpoint": _checkpoint,
}
