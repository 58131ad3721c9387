"""What people do to a run: signals, and requests to hold, release or cancel."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING, Final

from jobyard.control.requests import Request, Tray
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import FINAL, State

if TYPE_CHECKING:
    from jobyard.control.controller import Controller

INTERRUPTED: Final = 130
DRAINED: Final = 143


class Interventions:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._scheduler = controller.scheduler
        self.exit_status: int | None = None  # set by a signal
        self.takes_requests = False
        self._tray = Tray()
        self._killing = False

    def committed(self) -> None:
        self._tray.acknowledge()

    def signalled(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._controller.reporter.hang_up()
        elif number == signal.SIGTERM:
            self.exit_status = self.exit_status or DRAINED
            self._scheduler.halt("the run is draining")
            self._controller.reporter.notice(
                "Draining: running jobs finish, and nothing new starts."
            )
        elif self.exit_status != INTERRUPTED:
            self.exit_status = INTERRUPTED
            self._scheduler.halt("the run was interrupted")
            self._controller.reporter.notice(
                "Cancelling the running jobs. Ctrl-C again kills them at once."
            )
            self._controller.wind_down()
            for task in list(self._scheduler.in_flight):
                if not task.record.intent:
                    self._scheduler.stop(task, State.CANCELLED, "interrupted", by_user=True)
        elif self._killing:
            raise KeyboardInterrupt
        else:
            self._killing = True
            self._controller.reporter.notice(
                "Killing them. Ctrl-C once more leaves without waiting."
            )
            for task in self._scheduler.in_flight:
                self._controller.stop(task, at_once=True)

    def take_requests(self) -> None:
        if not self.takes_requests:
            return
        for request in self._tray.take():
            self._grant(request)
            self._controller.obey()

    def _grant(self, request: Request) -> None:
        for name in request.jobs:
            record = self._controller.books.records.get(name)
            if record is None or record.state in FINAL:
                continue
            task = self._controller.books.task_for(record)
            if request.action == "release":
                self._scheduler.release(task, request.reason, request.changes, by_user=True)
                continue
            state = State.HELD if request.action == "hold" else State.CANCELLED
            self._scheduler.stop(task, state, request.reason, by_user=True)
            if request.assume_dead and (attempt := self._controller.books.open.get(record.token)):
                outcome = Outcome(Cause.NODE_LOST, detail="it was assumed dead")
                self._controller.books.lose(
                    self._controller.books.links[attempt.allocation], outcome
                )
