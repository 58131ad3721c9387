"""Every event as a line of JSON."""

from __future__ import annotations

import json

from jobyard.model.event import Event, EventKind
from jobyard.notify.logfile import LogFile

_VERSION = 1
# Listed here, so that a change to the model cannot change the public record by accident.
_OF_EVENT = ("job", "rule", "serial", "attempt", "node", "reason", "by_user", "command", "output")
_OF_OUTCOME = (
    *("cause", "exit_code", "signal", "core_file", "detail"),
    *("wall", "user_cpu", "system_cpu", "suspended", "peak_memory"),
)
# Escapes all but ASCII, so that even a file name that is not UTF-8 can be written.
_encode = json.JSONEncoder(separators=(",", ":")).encode


class EventStream(LogFile):
    prefix = "events"
    opening = b'{"version":'
    closing = b"\n"
    kinds = frozenset(EventKind)

    def record(self, event: Event) -> str:
        fields = {
            "version": _VERSION,
            "id": event.id,
            "kind": event.kind,
            "time": event.time,
            "run": event.run,
        }
        for name in _OF_EVENT:
            if value := getattr(event, name):
                fields[name] = value
        if event.outcome:
            for name in _OF_OUTCOME:
                if (value := getattr(event.outcome, name)) not in (None, ""):
                    fields[name] = value
        for state, number in event.counts.items():
            fields[f"jobs_{state}"] = number
        return _encode(fields) + "\n"
