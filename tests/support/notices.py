"""Events, and a stand-in for the controller's side of a notifier."""

from __future__ import annotations

from itertools import count
from typing import Any

from jobyard.model.event import Event, EventKind, Notice
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.tables import Table, read_table
from jobyard.notify.notifier import Notifier
from jobyard.notify.settings import NotifySettings

NOON = 1_800_000_000.0
_ids = count(1)


def event(kind: str, **fields: Any) -> Event:
    job = {} if kind.startswith("run_") else {"job": "align[n=1]", "rule": "align", "serial": 1}
    usual = {"id": f"e-{next(_ids):06}", "time": NOON, "run": 1, **job}
    return Event(kind=EventKind(kind), **usual | fields)


def failure(**fields: Any) -> Event:
    return event("failed", **{"outcome": Outcome(Cause.EXIT_CODE, exit_code=3)} | fields)


class Outbox:
    def __init__(self, title: str = "genome", **settings: Any) -> None:
        self.notifier = Notifier(read_table(Table(settings), NotifySettings), title)
        self._rows: dict[int, Notice] = {}
        self._numbers = count(1)

    def commit(self, *events: Event) -> list[Notice]:
        return [
            Notice(next(self._numbers), channel, event)
            for event in events
            for channel in self.notifier.route(event)
        ]

    def post(self, notices: list[Notice]) -> None:
        self._rows.update((notice.number, notice) for notice in notices)
        self.notifier.post(notices)

    def send(self, *events: Event) -> None:
        self.post(self.commit(*events))

    def owed(self) -> list[Notice]:
        for number in self.notifier.delivered():
            del self._rows[number]
        return list(self._rows.values())

    def finish(self, *events: Event) -> list[Notice]:
        """Send these, close, and return what is still owed."""
        self.send(*events)
        self.notifier.close(30)
        return self.owed()
