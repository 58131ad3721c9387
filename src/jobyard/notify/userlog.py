"""The events of jobs in HTCondor's user-log format."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Sequence
from typing import BinaryIO

from jobyard.model.event import Event, EventKind
from jobyard.model.outcome import Cause, Outcome
from jobyard.notify.channel import Channel, DeliveryError
from jobyard.notify.logfile import LogFile
from jobyard.notify.text import one_line

Entry = tuple[int, str, list[str]]  # HTCondor's event number, the headline and the body

_NO_DAEMON = "<127.0.0.1:0>"  # readers expect an address
_HELD_BY_USER = (1, 0)
_HELD_BY_POLICY = (3, 0)
_HELD_FOR = {
    Cause.MISSING_OUTPUT: (12, errno.ENOENT),
    Cause.MISSED_START: (20, 0),
    Cause.OUT_OF_MEMORY: (34, 102),
    Cause.OUT_OF_TIME: (47, 0),
}


def _submitted(event: Event) -> Entry:
    notes = (event.audience and event.audience.notes) or event.job
    return 0, f"Job submitted from host: {_NO_DAEMON}", [f"    {_text(notes)}"]


def _started(event: Event) -> Entry:
    body = [f"\tSlotName: {_text(event.node)}"] if event.node else []
    return 1, f"Job executing on host: {_NO_DAEMON}", body


def _requeued(event: Event) -> Entry:
    outcome = event.outcome
    usage = [
        *_usage("Run", outcome),
        "\t0  -  Run Bytes Sent By Job",
        "\t0  -  Run Bytes Received By Job",
    ]
    displaced = outcome and outcome.cause in (
        Cause.PREEMPTED,
        Cause.NODE_LOST,
        Cause.WORKER_CRASHED,
    )
    if not displaced and (status := _exit_status(outcome)):
        body = ["\t(0) Job terminated and was requeued", *usage, *status, _reason(event)]
    else:
        body = ["\t(0) CPU times", *usage, _reason(event)]
    return 4, "Job was evicted.", body


def _done(event: Event) -> Entry:
    outcome = event.outcome
    status = _exit_status(outcome) or [_returned(0)]
    return 5, "Job terminated.", [*status, *_usage("Run", outcome), *_usage("Total", outcome)]


def _failed(event: Event) -> Entry:
    outcome = event.outcome
    if outcome and (outcome.signal or outcome.exit_code):
        return _done(event)
    return _removed(event)  # the only other ending, as a return value of 0 would read as success


def _removed(event: Event) -> Entry:
    return 9, "Job was aborted.", [_reason(event)]


def _held(event: Event) -> Entry:
    code, subcode = _HELD_BY_POLICY
    if event.by_user:
        code, subcode = _HELD_BY_USER
    elif event.outcome:
        code, subcode = _HELD_FOR.get(event.outcome.cause, _HELD_BY_POLICY)
    return 12, "Job was held.", [_reason(event), f"\tCode {code} Subcode {subcode}"]


def _released(event: Event) -> Entry:
    return 13, "Job was released.", [_reason(event)]


_ENTRIES: dict[EventKind, Callable[[Event], Entry]] = {
    EventKind.SUBMITTED: _submitted,
    EventKind.STARTED: _started,
    EventKind.REQUEUED: _requeued,
    EventKind.DONE: _done,
    EventKind.FAILED: _failed,
    EventKind.REMOVED: _removed,
    EventKind.HELD: _held,
    EventKind.RELEASED: _released,
}


class UserLog(LogFile):
    prefix = "user_log"
    opening = b"000 (000"
    closing = b"\n...\n"  # users' text cannot spell this: it is one line, and indented
    kinds = frozenset(_ENTRIES)

    def record(self, event: Event) -> str:
        number, headline, body = _ENTRIES[event.kind](event)
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time))
        cluster, process = self._number(event)
        header = f"{number:03} ({cluster:03}.{process:03}.000) {when} {headline}"
        return "\n".join([header, *body, "...\n"])

    def _number(self, event: Event) -> tuple[int, int]:
        return event.serial, 0


class _JobLog(UserLog):
    def _number(self, event: Event) -> tuple[int, int]:
        assert event.audience
        return event.audience.number

    def _intact_size(self, file: BinaryIO) -> int:
        try:
            return super()._intact_size(file)
        except DeliveryError:  # HTCondor too adds to whatever is there
            return file.seek(0, os.SEEK_END)


class JobLogs(Channel):
    """The logs that jobs name for themselves. They share a channel, as there may be one a job."""

    name = "job logs"
    kinds = UserLog.kinds
    interval = UserLog.interval

    def __init__(self) -> None:
        self._sent: set[str] = set()  # of a batch that is being repeated for another log's sake

    def send(self, events: Sequence[Event]) -> None:
        by_log: dict[str, list[Event]] = {}
        for event in events:
            if event.audience and event.audience.log not in self._sent:
                by_log.setdefault(event.audience.log, []).append(event)
        problem = ""
        for path, its_own in by_log.items():
            try:
                _JobLog(path).send(its_own)
                self._sent.add(path)
            except (DeliveryError, OSError) as error:
                problem = f"{path}: {error}"
        if problem:
            raise DeliveryError(problem)
        self._sent.clear()


def _exit_status(outcome: Outcome | None) -> list[str]:
    if outcome and outcome.signal:
        core = _text(outcome.core_file or "")
        return [
            f"\t(0) Abnormal termination (signal {outcome.signal})",
            f"\t(1) Corefile in: {core}" if core else "\t(0) No core file",
        ]
    return [_returned(outcome.exit_code)] if outcome and outcome.exit_code is not None else []


def _returned(code: int) -> str:
    return f"\t(1) Normal termination (return value {code})"


def _usage(span: str, outcome: Outcome | None) -> list[str]:
    user, system = (outcome.user_cpu, outcome.system_cpu) if outcome else (0, 0)
    return [
        f"\t\tUsr {_clock(user)}, Sys {_clock(system)}  -  {span} Remote Usage",
        f"\t\tUsr 0 00:00:00, Sys 0 00:00:00  -  {span} Local Usage",
    ]


def _clock(seconds: float) -> str:
    whole = round(seconds)
    return f"{whole // 86400} {whole // 3600 % 24:02}:{whole // 60 % 60:02}:{whole % 60:02}"


def _reason(event: Event) -> str:
    return f"\t{_text(event.reason) or _text(str(event.outcome or event.kind))}"


def _text(text: str) -> str:
    return one_line(text, 1000)
