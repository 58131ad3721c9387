"""What people do to a run: signals, and requests to hold, release or cancel."""

from __future__ import annotations

import signal
from typing import Final

from jobyard.control.claims import Claims
from jobyard.control.options import Reporter
from jobyard.control.requests import Request, RequestQueue
from jobyard.control.tracker import AttemptTracker
from jobyard.model.errors import abridge
from jobyard.model.records import FINAL, State
from jobyard.sites.allocations import Allocation
from jobyard.sites.open_sites import OpenSites
from jobyard.store.queue_files import note_stopped_jobs

INTERRUPTED: Final = 130
DRAINED: Final = 143


class Interventions:
    def __init__(
        self, attempts: AttemptTracker, claims: Claims, sites: OpenSites, reporter: Reporter
    ) -> None:
        self.exit_status: int | None = None  # set by a signal
        self.takes_requests = False
        self._attempts = attempts
        self._scheduler = attempts.scheduler
        self._claims = claims
        self._sites = sites
        self._reporter = reporter
        self._requests = RequestQueue(reporter.notice)
        self._steered: dict[str, tuple[State, str]] = {}  # since the last commit
        self.is_killing = False

    def apply_signal(self, number: int) -> None:
        scheduler, notice = self._scheduler, self._reporter.notice
        if number == signal.SIGHUP:
            self._reporter.hang_up()
        elif number == signal.SIGTERM:
            self.exit_status = self.exit_status or DRAINED
            scheduler.halt("the run is draining")
            notice("Draining: running jobs finish, and nothing new starts.")
        elif self.exit_status != INTERRUPTED:
            self.exit_status = INTERRUPTED
            scheduler.halt("the run was interrupted")
            notice("Cancelling the running jobs. Ctrl-C again kills them at once.")
            self._sites.take_back()
            awaited = self._claims.awaited()
            for task in [task for task in scheduler.in_flight if task.is_own]:
                if task.job.id in awaited:
                    scheduler.drop(task)
                elif not task.record.intent:
                    scheduler.stop(task, State.CANCELLED, "interrupted", by_user=True)
        elif self.is_killing:
            raise KeyboardInterrupt
        else:
            self.is_killing = True
            notice("Killing them. Ctrl-C once more leaves without waiting.")
            for task in list(scheduler.in_flight):
                if task.is_own and (allocation := self._attempts.allocation_of(task)):
                    self._sites.stop(allocation, task.record.token, at_once=True)

    def take_requests(self) -> list[Request]:
        return self._requests.take() if self.takes_requests else []

    def apply_request(self, request: Request) -> None:
        dead: dict[Allocation, list[int]] = {}
        for name in request.jobs:
            record = self._attempts.records.get(name)
            if record is None or record.state in FINAL:
                continue
            task = self._attempts.task_for(record)
            if request.action == "release":
                self._scheduler.release(task, request.reason, request.changes, by_user=True)
            else:
                state = State.HELD if request.action == "hold" else State.CANCELLED
                self._scheduler.stop(task, state, request.reason, by_user=True)
                if request.assume_dead and (allocation := self._attempts.allocation_of(task)):
                    dead.setdefault(allocation, []).append(record.token)
            self._steered[name] = record.intent or record.state, request.reason
        for allocation, tokens in dead.items():
            if others := self._attempts.assume_dead(allocation, tokens):
                self._reporter.notice(
                    f"Still waiting for {abridge(others)} in the same allocation, which may be "
                    "running. If that is gone too, name it with --assume-dead."
                )

    def flush(self) -> None:
        """Note holds, releases and cancellations in the queue, which outlives the store."""
        if self._steered:
            note_stopped_jobs(self._steered)
            self._steered.clear()

    def committed(self) -> None:
        self._requests.acknowledge()
