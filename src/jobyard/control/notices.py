"""Turn moves into events, and see them from the outbox to their channels."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Final

from jobyard.control.books import Books
from jobyard.control.queries import logs
from jobyard.model.errors import JobyardError
from jobyard.model.event import Event, EventKind, Notice
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import State
from jobyard.model.tables import Table, read_table
from jobyard.schedule.task import Moved

if TYPE_CHECKING:
    from jobyard.notify.courier import Courier

_PATIENCE: Final = 10.0  # seconds that a finished run waits for its last notices
_KINDS: Final = {
    State.RUNNING: EventKind.STARTED,
    State.DONE: EventKind.DONE,
    State.FAILED: EventKind.FAILED,
    State.HELD: EventKind.HELD,
    State.CANCELLED: EventKind.REMOVED,
}


def courier_for(table: Table) -> Courier:
    from jobyard.notify.courier import Courier
    from jobyard.notify.settings import NotifySettings

    try:
        return Courier(read_table(table, NotifySettings), os.path.basename(os.getcwd()))
    except JobyardError as error:
        raise error.at(table.place) from None


def _time_of(move: Moved) -> float:
    """An attempt may have started or ended long before a controller heard of it."""
    if move.state is State.RUNNING:
        return move.task.began
    if move.previous is State.RUNNING and move.outcome:
        return min(time.time(), move.task.began + move.outcome.wall)
    return time.time()


class Notices:
    def __init__(self, books: Books, courier: Courier | None) -> None:
        self._books = books
        self._outbox = books.store.outbox
        self._unposted = list(books.store.read("outbox", Notice))
        self._courier = courier or (courier_for(Table()) if self._unposted else None)
        self._kinds = self._courier.kinds if self._courier else frozenset()
        self._number = books.store.last_key("outbox")

    def job_moved(self, move: Moved) -> None:
        if not (self._kinds or move.task.job.rule.audience) or not move.in_series:
            return
        if move.opened:
            self._job_event(EventKind.SUBMITTED, move)
        if move.state in _KINDS:
            self._job_event(_KINDS[move.state], move)
        elif move.outcome:
            self._job_event(EventKind.REQUEUED, move)
        elif move.previous is State.HELD:
            self._job_event(EventKind.RELEASED, move)

    def run_event(self, kind: EventKind, counts: Mapping[State, int], reason: str = "") -> None:
        if kind in self._kinds:
            tally = {state.value: number for state, number in counts.items() if number}
            event_id = f"{self._books.new_token()}-{kind}"
            self._owe(
                Event(event_id, kind, time.time(), self._books.run, reason=reason, counts=tally)
            )

    def committed(self) -> None:
        if not self._courier:
            return
        if self._unposted:
            self._courier.post(self._unposted)
            self._unposted = []
        self._outbox.update(dict.fromkeys(self._courier.delivered()))
        for problem in self._courier.problems():
            self._books.notice(problem)

    def close(self) -> None:
        if self._courier:
            self._courier.close(_PATIENCE)
            self._unposted = []
            self.committed()

    def _job_event(self, kind: EventKind, move: Moved) -> None:
        if audience := move.task.job.rule.audience:
            self._courier = self._courier or courier_for(Table())
        elif kind not in self._kinds:
            return
        record = move.task.record
        of_attempt = kind is EventKind.STARTED or (move.outcome and kind is not EventKind.SUBMITTED)
        event = Event(
            f"{record.token if of_attempt else self._books.new_token()}-{kind}",
            kind,
            _time_of(move) if of_attempt else time.time(),
            self._books.run,
            record.id,
            record.rule,
            record.serial,
            audience=audience,
        )
        if kind is not EventKind.SUBMITTED:
            event.attempt, event.node = record.attempts, record.node or ""
            event.outcome, event.reason = move.outcome, move.reason
            if record.cause is Cause.MISSED_START and not move.outcome:
                event.outcome = Outcome(Cause.MISSED_START)
            event.by_user = record.by_user and kind in (
                EventKind.HELD,
                EventKind.RELEASED,
                EventKind.REMOVED,
            )
        if move.outcome and (setback := self._books.settlement.setbacks.get(record.id)):
            command = setback.order.gist or setback.order.command
            event.command, event.output = command[:2000], logs.tail(setback)
        self._owe(event)

    def _owe(self, event: Event) -> None:
        assert self._courier
        for channel in self._courier.route(event):
            self._number += 1
            notice = self._outbox[self._number] = Notice(self._number, channel, event)
            self._unposted.append(notice)
