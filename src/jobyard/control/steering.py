"""Deliver a request to the controller, becoming one for a moment if none is running."""

from __future__ import annotations

import os
import time
from typing import Final

from jobyard.control import requests
from jobyard.control.controller import Controller
from jobyard.control.notices import courier_for
from jobyard.control.options import Options, Reporter
from jobyard.control.requests import Request
from jobyard.formats.settings import read_settings
from jobyard.model.errors import JobyardError
from jobyard.model.records import Run
from jobyard.model.tables import Table
from jobyard.schedule.capacity import Capacity
from jobyard.store.lease import Lease, LeaseBusy

PATIENCE: Final = 30.0


def deliver(request: Request, last_run: Run | None, reporter: Reporter) -> bool:
    """False if no controller took it in time. It then waits for the next that looks."""
    path = requests.post(request)
    deadline, options = time.monotonic() + PATIENCE, Options()
    while os.path.exists(path):
        if time.monotonic() > deadline:
            return False
        if holder := Lease.holder():
            holder.ring()
            time.sleep(0.05)
            continue
        try:
            _stand_in(request, options, last_run, reporter, deadline)
        except LeaseBusy:
            continue
        except JobyardError as error:
            if options.offline or not request.assume_dead:
                raise
            reporter.notice(f"Going on, though {error.problem}.")
            options = Options(offline=True)
    return True


def _stand_in(
    request: Request, options: Options, last_run: Run | None, reporter: Reporter, deadline: float
) -> None:
    notify = read_settings().notify.overridden_by(Table(last_run.notify if last_run else None))
    courier = courier_for(notify) if notify else None
    with Controller.open(Capacity(), options, reporter, courier) as controller:
        records = [controller.books.records.get(name) for name in request.jobs]
        controller.takes_requests = True
        controller.pump(
            lambda: time.monotonic() > deadline or not any(r and r.intent for r in records)
        )
        controller.finish()
