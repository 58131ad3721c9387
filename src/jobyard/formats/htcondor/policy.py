"""Retries, deferral, and the `on_exit_*` and `periodic_*` expressions, as a `Policy`."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

from jobyard.formats.htcondor.classads import Expression, Value, as_text, number
from jobyard.formats.htcondor.commands import Commands
from jobyard.formats.htcondor.program import Program
from jobyard.formats.htcondor.reading import whole_number
from jobyard.formats.htcondor.starter import NO_INPUT, NO_OUTPUT
from jobyard.model.outcome import Cause
from jobyard.model.policy import (
    Action,
    Checkpoint,
    Ending,
    ExitClause,
    PeriodicClause,
    PeriodicStatus,
    until_released,
)
from jobyard.model.units import MIB

MOST_STARTS: Final = 100  # HTCondor would go on for ever
_DEFAULT_RETRIES: Final = 2
_SHORTEST_WINDOW: Final = 5  # seconds; a job needs a moment to start
_HORIZON: Final = [0, *(2**power for power in range(26))]  # seconds, up to a year
_STATUS: Final = {"idle": 1, "running": 2, "held": 5}
_HOLD_CODES: Final = {Cause.OUT_OF_MEMORY: 34, Cause.OUT_OF_TIME: 47, Cause.MISSED_START: 20}
_EXITED: Final = (Cause.SUCCESS, Cause.EXIT_CODE, Cause.SIGNAL)
_PERIODIC: Final = {
    Action.HOLD: ("idle", "running"),
    Action.RELEASE: ("held",),
    Action.REMOVE: ("idle", "running", "held"),
}
# What HTCondor knows of a job and Jobyard does not. An expression with one would never be true.
_NEVER_KNOWN: Final = (
    *("DiskUsage", "DiskUsage_RAW", "RequestDisk", "ImageSize", "ImageSize_RAW", "CpusUsage"),
    *("RemoteUserCpu", "RemoteSysCpu", "ResidentSetSize_RAW", "CommittedTime", "BytesSent"),
    *("CumulativeSlotTime", "BytesRecvd", "HoldReason", "LastHoldReason", "LastHoldReasonCode"),
    *("NumSystemHolds", "NumHoldsByReason", "NumVacates", "RemoteHost", "LastRemoteHost"),
)
_UNKNOWN_WHILE_HELD: Final = ("MemoryUsage", "ResidentSetSize", "RemoteWallClockTime")
_FAILED_TRANSFERS: Final = (
    ExitClause(NO_INPUT, Action.HOLD, "an input could not be transferred"),
    ExitClause(NO_OUTPUT, Action.HOLD, "an output could not be transferred"),
)


class JobPolicy:
    """Reads the commands of one process into `fields` of a `Policy`."""

    def __init__(
        self, commands: Commands, facts: Mapping[str, Value], program: Program, remove_when: str
    ) -> None:
        """`facts` are the job's attributes that never change."""
        self._facts = {**facts, "QDate": int(time.time()), "CumulativeSuspensionTime": 0}
        self._exit: list[ExitClause] = [*_FAILED_TRANSFERS]
        self._periodic: list[PeriodicClause] = []
        self.fields: dict[str, Any] = {}
        self._read_periodic(commands, remove_when)
        if hold := _condition(commands, "on_exit_hold"):
            self._at_exit(hold.holds, Action.HOLD, self._reason(commands, "on_exit_hold"))
        removes = any(clause.action is Action.REMOVE for clause in self._periodic)
        # It has endings that a plain number of retries would not see.
        self.has_own_exit_rules = self._read_retries(commands, program.success) or removes
        self._read_times(commands)
        if program.saves:  # for its folder: the starter restarts the job, and no warning is sent
            self.fields["checkpoint"] = Checkpoint(exit_code=-1, before=0)
        self.fields |= {"on_exit": tuple(self._exit), "periodic": tuple(self._periodic)}

    def _read_periodic(self, commands: Commands, remove_when: str) -> None:
        for action, measures in _PERIODIC.items():
            name = f"periodic_{action}"
            expression = _condition(commands, name)
            if action is Action.REMOVE and remove_when:
                either = f"({commands.text(name, 'false')}) =?= true || ({remove_when})"
                expression = Expression(either, commands.attributes)
            reason = self._reason(commands, name)
            if expression:
                limit = partial(self._seconds_until, expression)
                self._periodic += (PeriodicClause(action, one, limit, reason) for one in measures)
                if action is Action.RELEASE:
                    self.fields["max_starts"] = MOST_STARTS
                else:
                    self._at_exit(expression.holds, action, reason)
        if commands.switch("hold"):
            self._periodic.append(
                PeriodicClause(Action.HOLD, "idle", until_released, "hold = true")
            )

    def _reason(self, commands: Commands, name: str) -> str:
        if (subcode := commands.number(f"{name}_subcode")) is not None:
            self._facts["HoldReasonSubCode"] = subcode
        own = commands.expression(f"{name}_reason")
        return as_text(own.value(self._facts) if own else None) or f"{name} is true"

    def _read_retries(self, commands: Commands, success: int) -> bool:
        leaves, most = _condition(commands, "on_exit_remove"), commands.number("max_retries")
        until = commands.read("retry_until", partial(_until, commands), None)
        if most is None and (until or commands.find("success_exit_code")):
            most = _DEFAULT_RETRIES
        if most is None and not leaves:
            return False

        def stays(ad: Mapping[str, Value]) -> bool:
            if most is None:
                return leaves is not None and leaves.holds(ad) is False
            spent = int(ad["NumJobStarts"] or 0) > most or ad["ExitCode"] == success
            return not (spent or any(one and one.holds(ad) for one in (until, leaves)))

        self.fields |= {"retries": max(most or 0, 0), "max_starts": MOST_STARTS}
        self._at_exit(stays, Action.RETRY)
        self._at_exit(lambda ad: ad["ExitCode"] == success, Action.DONE)
        self._at_exit(lambda _: True, Action.FAIL, "it is not retried again")
        return True

    def _read_times(self, commands: Commands) -> None:
        start = commands.read("deferral_time", partial(number, facts=self._facts), None)
        window = commands.number("deferral_window")
        if start is not None:
            self.fields["not_before"] = min(max(float(start), 0.0), 1e11)
            if window:
                self.fields["start_window"] = min(max(window, _SHORTEST_WINDOW), 1e10)
        if commands.find("allowed_execute_duration") or commands.find("allowed_job_duration"):
            self._exit.append(ExitClause(Cause.OUT_OF_TIME, Action.HOLD, "that is all it may take"))

    def _at_exit(
        self, test: Callable[[Mapping[str, Value]], object], action: Action, reason: str = ""
    ) -> None:
        """Add a clause that takes the action if `test` holds for the job's ad when it exits."""

        def applies(ending: Ending) -> object:
            if ending.cause not in _EXITED:
                return False
            now = int(time.time())
            status = -ending.signal if ending.signal else ending.exit_code
            current = PeriodicStatus("running", now - ending.wall, ending.attempt, None, status)
            usage = {
                "NumJobCompletions": ending.attempt,
                "CompletionDate": now,
                "RemoteWallClockTime": ending.wall,
                "MemoryUsage": ending.peak_memory // MIB,
                "ResidentSetSize": ending.peak_memory // 1024,
            }
            return test(self._ad(current) | _exit_attributes(status) | usage)

        self._exit.append(ExitClause(applies, action, reason))

    def _seconds_until(self, expression: Expression, current: PeriodicStatus) -> float | None:
        """The seconds in its present state after which the expression is true, if it ever is.

        Only the clock moves while a job stays as it is, so the future can be searched.
        """
        ad = self._ad(current)

        def holds(seconds: int) -> bool:
            clocks = {"CurrentTime": int(current.since) + seconds}
            if current.state == "running":
                clocks["RemoteWallClockTime"] = seconds
            return bool(expression.holds(ad | clocks))

        moments = _HORIZON if expression.names & {"currenttime", "remotewallclocktime"} else [0]
        if (latest := next(filter(holds, moments), None)) is None:
            return None
        return latest // 2 + bisect_left(range(latest // 2, latest), True, key=holds)

    def _ad(self, current: PeriodicStatus) -> dict[str, Value]:
        since, starts, status = int(current.since), current.starts, current.exit_status
        is_held, is_running = current.state == "held", current.state == "running"
        code = status - 200 if status in (NO_INPUT, NO_OUTPUT) else 3
        began = "JobStartDate", "JobCurrentStartDate", "JobCurrentStartExecutingDate", "ShadowBday"
        return {
            "HoldReasonSubCode": 0,
            **self._facts,
            "JobStatus": _STATUS[current.state],
            "EnteredCurrentStatus": since,
            **dict.fromkeys(("NumJobStarts", "NumShadowStarts", "JobRunCount"), starts),
            "NumJobCompletions": starts - is_running,
            "NumHolds": max(starts, 1) if is_held else None,
            "HoldReasonCode": _HOLD_CODES.get(current.cause or Cause.SUCCESS, code)
            if is_held
            else None,
            **dict.fromkeys(began, since if is_running else None),
            **_exit_attributes(status if current.cause in _EXITED else None),
        }


def _condition(commands: Commands, name: str) -> Expression | None:
    if expression := commands.expression(name):
        for attribute in _NEVER_KNOWN + _UNKNOWN_WHILE_HELD * (name == "periodic_release"):
            if attribute.lower() in expression.names:
                problem = f"{name} uses {attribute}, which Jobyard does not know"
                commands.refuse(name, problem, "Take it out of the expression.")
    return expression


def _exit_attributes(status: int | None) -> dict[str, Value]:
    signalled = status is not None and status < 0
    return {
        "ExitBySignal": signalled,
        "ExitCode": None if signalled else status,
        "ExitSignal": -status if status and signalled else None,
        "ExitStatus": 0,
    }


def _until(commands: Commands, text: str) -> Expression:
    is_code = whole_number(text) is not None
    return Expression(f"ExitCode =?= {text}" if is_code else text, commands.attributes)
