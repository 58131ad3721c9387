"""The controller that a client starts when there is none. It has no run, and leaves when idle."""

from __future__ import annotations

import contextlib
import time
from typing import Final

from jobyard.config.settings import read_settings
from jobyard.control.controller import Controller
from jobyard.control.notices import notifier_for
from jobyard.control.options import Options, Reporter
from jobyard.control.queue.calls import forget_values
from jobyard.control.queue.server import QueueServer
from jobyard.schedule.capacity import Capacity
from jobyard.store.active_projects import ActiveProject
from jobyard.store.lease import Lease, LeaseBusy
from jobyard.store.queue_files import ClientFiles, client_numbers
from jobyard.system.process_id import this_user

_IDLE: Final = 0.5  # seconds for which it stays with nothing to do, as for the next of a loop
_IDLE_WITH_CLIENTS: Final = 60.0  # so that a notebook's next cell finds its processes and pilots
_LOOK_AGAIN: Final = 1.0  # seconds between tries for the lease


def serve(reporter: Reporter) -> None:
    """Serve this user's clients, as soon as the lease is free."""
    if Lease.holder_user() != this_user():  # it may be long until our turn
        ActiveProject.here().add()
    while any(ClientFiles(number).is_ours() for number in client_numbers()):
        if not Lease.holder():
            with contextlib.suppress(LeaseBusy):
                server = _serve(reporter)
                if not server or _is_relieved(server):
                    return
        time.sleep(_LOOK_AGAIN)


def _is_relieved(server: QueueServer) -> bool:
    """Wait for the run that asked for a turn to take it. False if that run has died instead."""
    while not Lease.holder():
        if not server.is_asked_to_leave:
            server.forget_waiting_runs()
            return False
        time.sleep(_LOOK_AGAIN)
    return True


def _serve(reporter: Reporter) -> QueueServer | None:
    """Be the controller until it is idle. Returns its server if it left for another run's turn."""
    notify = read_settings().notify
    notifier = notifier_for(notify) if notify else None
    options = Options(keep_going=True)
    with Controller.open(Capacity(0), options, reporter, notifier, serves=True) as controller:
        controller.hands_on = False  # after an error, a successor would only meet the same
        controller.wakeups.listen()
        controller.interventions.takes_requests = True
        busy_at = time.monotonic()

        def is_over() -> bool:
            nonlocal busy_at
            server, now = controller.server, time.monotonic()
            if controller.interventions.exit_status or (server and server.is_asked_to_leave):
                return True
            if server and server.has_work:
                busy_at = now
            return now - busy_at > (_IDLE_WITH_CLIENTS if server and server.has_clients else _IDLE)

        controller.run_until(is_over)
        controller.wind_down()
        forget_values(controller.records)
        controller.finish()
        is_asked = controller.server and controller.server.is_asked_to_leave
        controller.hands_on = not (controller.interventions.exit_status or is_asked)
        return controller.server if is_asked and not controller.interventions.exit_status else None
