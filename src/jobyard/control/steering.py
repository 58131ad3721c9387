"""Deliver a request to the controller, becoming one for a moment if none is running."""

from __future__ import annotations

import os
import time
from collections.abc import Container, Iterable, Mapping
from typing import Final

from jobyard.config.resources import read_resources
from jobyard.config.settings import read_settings
from jobyard.control import requests
from jobyard.control.controller import Controller
from jobyard.control.notices import notifier_for
from jobyard.control.options import Options, Reporter
from jobyard.control.requests import Action, Request
from jobyard.control.turns import NotYourTurn
from jobyard.model.errors import JobyardError
from jobyard.model.records import IN_FLIGHT, JobRecord, Run, State
from jobyard.model.tables import Table
from jobyard.schedule.capacity import Capacity
from jobyard.store.lease import Lease, LeaseBusy
from jobyard.system import fresh
from jobyard.system.files import remove
from jobyard.system.process_id import is_this_user
from jobyard.system.text import check_name

PATIENCE: Final = 30.0
PAST: Final = {"hold": "held", "release": "released", "cancel": "cancelled"}
_APPLIES_TO: Final = {
    "hold": IN_FLIGHT | {State.WAITING},
    "release": frozenset({State.HELD}),
    "cancel": IN_FLIGHT | {State.WAITING, State.HELD},
}


def applicable(action: Action, records: Iterable[JobRecord], unjudged: Container[str]) -> list[str]:
    """List the jobs that an action applies to.

    A job that is being stopped counts as being where it is going.
    """
    states = _APPLIES_TO[action]
    return [
        one.id
        for one in records
        if (State.RUNNING if one.id in unjudged else one.state) in states or one.intent in states
    ]


def reason_for(action: Action, typed: str | None) -> str:
    return check_name(typed or f"{PAST[action]} by the user")


def read_changes(typed: Mapping[str, str | None]) -> dict[str, float]:
    resources = read_resources(dict(typed))
    return {name: resources.value_of(name) for name, text in typed.items() if text is not None}


def deliver(
    request: Request, last_run: Run | None, reporter: Reporter, *, offline: bool = False
) -> bool:
    """Post a request, and wait. False if no controller took it in time: the next to look will.

    With `offline`, the stopping of a job on a site is only stored, for the next controller.
    """
    if last_run and not is_this_user(user := last_run.user) and os.getuid() and Lease.holder():
        problem = f"the run in this folder is {user}'s, and takes requests from no one else"
        raise JobyardError(problem, f"Ask {user}, or wait for it to end.")
    options = Options(offline=offline, out_of_turn=request.assume_dead)
    try:
        return _deliver(request, last_run, reporter, options)
    except PermissionError as error:
        raise JobyardError(f"cannot write {error.filename}", "Only the run's owner can.") from None


def _deliver(request: Request, last_run: Run | None, reporter: Reporter, options: Options) -> bool:
    path = requests.post(request)
    deadline = time.monotonic() + PATIENCE
    while fresh.exists(path):
        if time.monotonic() > deadline:
            return False
        if holder := Lease.holder():
            holder.wake()
            time.sleep(0.05)
            continue
        try:
            _serve_request(request, options, last_run, reporter, deadline)
        except NotYourTurn:
            remove(path)
            raise
        except LeaseBusy:
            continue
        except JobyardError as error:
            if options.offline or not request.assume_dead:
                raise
            reporter.notice(f"Going on, though {error.problem}.")
            options = Options(offline=True, out_of_turn=True)
    return True


def _serve_request(
    request: Request, options: Options, last_run: Run | None, reporter: Reporter, deadline: float
) -> None:
    notify = read_settings().notify.overridden_by(Table(last_run.notify if last_run else None))
    notifier = notifier_for(notify) if notify else None
    with Controller.open(Capacity(), options, reporter, notifier) as controller:
        attempts = controller.attempts
        beyond_reach = {
            task.job.id
            for allocation in attempts.allocations.values()
            if allocation.record.site not in controller.sites
            for task in attempts.tasks_of(allocation)
        }
        records = [attempts.records.get(name) for name in request.jobs if name not in beyond_reach]
        controller.interventions.takes_requests = True
        controller.run_until(
            lambda: time.monotonic() > deadline or not any(r and r.intent for r in records)
        )
        controller.finish()
