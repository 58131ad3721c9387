"""Turn moves into events, and see them from the outbox to their channels."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Final

from jobyard.model.errors import JobyardError
from jobyard.model.event import Event, EventKind, Notice
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Attempt, State
from jobyard.model.tables import Table, read_table
from jobyard.schedule.task import Moved, Task
from jobyard.store import logs
from jobyard.store.job_records import JobRecords
from jobyard.store.store import Store

if TYPE_CHECKING:
    from jobyard.notify.notifier import Notifier

_PATIENCE: Final = 10.0  # seconds that a finished run waits for its last notices
_KINDS: Final = {
    State.RUNNING: EventKind.STARTED,
    State.DONE: EventKind.DONE,
    State.FAILED: EventKind.FAILED,
    State.HELD: EventKind.HELD,
    State.CANCELLED: EventKind.REMOVED,
}


def notifier_for(table: Table) -> Notifier:
    from jobyard.notify.notifier import Notifier
    from jobyard.notify.settings import NotifySettings

    try:
        return Notifier(read_table(table, NotifySettings), os.path.basename(os.getcwd()))
    except JobyardError as error:
        raise error.at(table.place) from None


def _time_of(move: Moved) -> float:
    """When a change of state happened.

    An attempt may have started or ended long before a controller heard of it.
    """
    if move.state is State.RUNNING:
        return move.task.began
    if move.previous is State.RUNNING and move.outcome:
        return min(time.time(), move.task.began + move.outcome.wall)
    return time.time()


class Notices:
    def __init__(
        self,
        store: Store,
        records: JobRecords,
        setbacks: Mapping[str, Attempt],
        notifier: Notifier | None,
        warn: Callable[[str], None],
        overridden: Collection[str],
    ) -> None:
        """`overridden` names the channels that the command line has set.

        Those, and a job's own, hear of it from its run. The folder's hear from the lease's holder.
        """
        self._overridden = overridden
        self._store = store
        self._new_token = records.new_token
        self._setbacks = setbacks
        self._warn = warn
        self._unposted = list(store.read("outbox", Notice))
        self._notifier = notifier or (notifier_for(Table()) if self._unposted else None)
        self._kinds = self._notifier.kinds if self._notifier else frozenset()
        self._number = store.last_key("outbox")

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
            event_id = f"{self._new_token()}-{kind}"
            self._owe(
                Event(
                    event_id, kind, time.time(), self._store.run_number, reason=reason, counts=tally
                )
            )

    def committed(self) -> None:
        if not self._notifier:
            return
        if self._unposted:
            self._notifier.post(self._unposted)
            self._unposted = []
        self._store.delete_notices(self._notifier.delivered())
        for problem in self._notifier.problems():
            self._warn(problem)

    def close(self) -> None:
        if self._notifier:
            self._notifier.close(_PATIENCE)
            self._unposted = []
            self.committed()

    def _job_event(self, kind: EventKind, move: Moved) -> None:
        if audience := move.task.job.rule.audience:
            self._notifier = self._notifier or notifier_for(Table())
        elif kind not in self._kinds:
            return
        record = move.task.record
        of_attempt = kind is EventKind.STARTED or (move.outcome and kind is not EventKind.SUBMITTED)
        event = Event(
            f"{record.token if of_attempt else self._new_token()}-{kind}",
            kind,
            _time_of(move) if of_attempt else time.time(),
            self._store.run_number,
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
        if move.outcome and (setback := self._setbacks.get(record.id)):
            command = setback.order.executable.shown
            ends = (f"==> end of {path} <==\n{end}" for path, end in logs.log_ends(setback).items())
            event.command = command[:2000]
            event.output = "\n".join(filter(None, [logs.tail(setback), *ends]))
        self._owe(event, move.task)

    def _owe(self, event: Event, task: Task | None = None) -> None:
        assert self._notifier
        for channel in self._notifier.route(event):
            is_of_folder = self._notifier.is_of_folder(channel, self._overridden)
            if task and (not self._store.lease_number if is_of_folder else task.client):
                continue
            self._number += 1
            self._store.save_notice(notice := Notice(self._number, channel, event))
            self._unposted.append(notice)
