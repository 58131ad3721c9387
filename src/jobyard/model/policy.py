"""What happens to a job when it ends, waits or runs for too long."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any

from msgspec import Struct, structs

from jobyard.model.outcome import Cause


class Action(StrEnum):
    DONE = "done"
    RETRY = "retry"
    HOLD = "hold"
    REMOVE = "remove"
    FAIL = "fail"
    RELEASE = "release"  # periodic policy only


class Ending(Struct, frozen=True):
    """What a predicate in `on_exit` is given."""

    cause: str
    exit_code: int | None
    signal: int | None
    attempt: int
    wall: float
    peak_memory: int


class PeriodicStatus(Struct, frozen=True):
    """What a function in place of a periodic limit is given."""

    state: str  # idle, running or held
    since: float
    starts: int
    cause: Cause | None  # of its latest attempt, as is the next
    exit_status: int | None
    was_released: bool = False  # by a person


class ExitClause(Struct, frozen=True):
    when: Cause | int | Callable[[Ending], object]
    action: Action
    reason: str = ""


class PeriodicClause(Struct, frozen=True):
    action: Action
    measure: str  # idle, running or held, in seconds; or starts
    limit: float | Callable[[PeriodicStatus], float | None]  # None for never
    reason: str = ""
    completes_hold: bool = False  # the run waits for it, and the hold's reason is kept


def until_released(standing: PeriodicStatus) -> float | None:
    """The limit of a clause that holds a job before its first start, until a person releases it."""
    return None if standing.was_released or standing.starts else 0.0


class Checkpoint(Struct, frozen=True):
    exit_code: int = 85
    signal: str = "SIGUSR1"
    before: float = 60.0  # seconds before the time limit


class Policy(Struct, frozen=True):
    retries: int = 0
    backoff: float = 0.0
    max_backoff: float = 3600.0
    success_codes: frozenset[int] = frozenset()
    stop_codes: frozenset[int] = frozenset()
    on_exit: tuple[ExitClause, ...] = ()
    on_failure: Action = Action.FAIL
    enforce_memory: bool = False
    max_memory: int | None = None
    max_time: float | None = None
    max_starts: int = 10
    periodic: tuple[PeriodicClause, ...] = ()
    not_before: float | None = None
    start_window: float | None = None
    checkpoint: Checkpoint | None = None
    restart_code: int | None = None  # the exit code by which a job asks to be started again

    def overridden_by(self, settings: Mapping[str, Any]) -> Policy:
        """Return this policy with `settings` applied.

        Clauses add up, the more specific first; any other setting is replaced.
        """
        if not settings:
            return self
        # A limit replaces the default one of its kind, or a rule could never allow more.
        periodic = *self.periodic, *settings.get("periodic", ())
        limits = {(c.action, c.measure, callable(c.limit)): c for c in periodic}
        clauses = {
            "on_exit": settings.get("on_exit", ()) + self.on_exit,
            "periodic": tuple(limits.values()),
        }
        return structs.replace(self, **{**settings, **clauses})
