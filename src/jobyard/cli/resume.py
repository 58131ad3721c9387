"""`jobyard resume`, which a controller's batch job runs.

It queues the job's successor, and runs the controller as a child. When time is short it kills that
child, which costs no job anything: the successor adopts them all, as after any crash.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import pickle
import signal
import sys
import time
from typing import Final

import click

from jobyard.backends.base import Busy, Refused, Ticket, Unavailable
from jobyard.backends.transport import is_inherited
from jobyard.cli import console, launch
from jobyard.cli.until import run_until
from jobyard.control.options import Options
from jobyard.formats.load import load
from jobyard.model.errors import JobyardError
from jobyard.model.job import Blueprint
from jobyard.model.question import Unanswered
from jobyard.sites.controller_job import ControllerJob, ControllerQueue
from jobyard.store.lease import Lease, LeaseBusy
from jobyard.system.offer import find_offer
from jobyard.system.process_id import node_name

_MOST_CRASHES: Final = 3
_TRY_AGAIN: Final = 30.0  # seconds between tries to queue a successor
_OF_THE_NODE: Final = ("TMPDIR", "XDG_RUNTIME_DIR", "KRB5CCNAME")


@click.command(hidden=True)
@click.argument("token")
def resume(token: str) -> int:
    """Go on with a run, in the batch job that has this token."""
    job = ControllerJob.read()
    seconds = job and job.resources.time
    deadline = find_offer(seconds=seconds or 0).deadline or math.inf
    while job and str(Lease.holder()) == job.starter:
        time.sleep(0.5)
    if not (job := ControllerJob.read()) or job.token != token:
        return 0
    _restore_environment(job)
    with contextlib.closing(ControllerQueue(job.settings)) as queue:
        own = queue.find_next(job)
        _say(f"job {own and own.native_id} has started on {node_name()}.")
        if job.crashes >= _MOST_CRASHES:
            _say(f"its last {job.crashes} jobs have failed, so it gives up. Mend that, and rerun.")
            queue.end(job, spared=own)
            return 1
        job.crashes += 1
        return _supervise(job, queue, own, deadline)


def _supervise(
    job: ControllerJob, queue: ControllerQueue, own: Ticket | None, deadline: float
) -> int:
    has_successor = _queue_successor(job, queue, own)
    child = multiprocessing.get_context("fork").Process(target=_control, args=[job])
    child.start()
    must_leave = False

    def leave(*_: object) -> None:
        nonlocal must_leave
        must_leave = True
        child.kill()  # before it takes a scheduler's TERM as an order to drain the run

    signal.signal(signal.SIGTERM, leave)
    while child.is_alive():
        child.join(min(_TRY_AGAIN, max(0.1, deadline - time.time())))
        if child.is_alive() and time.time() >= deadline:
            leave()
        if child.exitcode != 0:
            has_successor = has_successor or _queue_successor(job, queue, own)
    if not job.is_current:
        return 0
    if child.exitcode == 0 and not must_leave:
        queue.end(job, spared=own)
        return 0
    if must_leave:
        job.crashes = 0
        job.save()
    with contextlib.suppress(LeaseBusy):  # only here is it plain at once that its holder is dead
        Lease.acquire(_say).release()
    how = "hands over" if must_leave else f"has failed, with status {child.exitcode}"
    _say(f"it {how}." if has_successor else "it has no successor. To go on, rerun the command.")
    return int(not must_leave)


def _queue_successor(job: ControllerJob, queue: ControllerQueue, own: Ticket | None) -> bool:
    if not own or not job.is_current:
        return False
    try:
        queue.submit(job, own)
    except (Busy, Refused, Unavailable) as error:
        _say(f"{job.site} has not taken its successor: {error}")
        return False
    return True


def _control(job: ControllerJob) -> None:
    """Be the controller. Exits with 0 if the run is over, however it went."""
    options, counts = Options(**pickle.loads(job.options) | {"resumes": True}), {}

    def run(blueprint: Blueprint) -> int:
        status, found = launch.launch(blueprint, job.source, options, live=False)
        counts.update(found)  # none if it has lost its store
        return status

    try:
        with launch.without_collection():
            if job.until:
                run_until(job.until, job.source, load(job.source), run, is_single=True)
            else:
                run(load(job.source))
    except JobyardError as error:
        console.error(str(error))
        sys.exit(0 if isinstance(error, Unanswered) else 2)
    sys.exit(0 if counts else 1)


def _restore_environment(job: ControllerJob) -> None:
    """Take the variables of the shell that began the run, and this job's own from its scheduler."""
    own = {k: v for k, v in os.environ.items() if is_inherited(k) or k in _OF_THE_NODE}
    os.environb.clear()
    os.environb.update(job.environment)
    for name in _OF_THE_NODE:
        os.environ.pop(name, None)
    os.environ.update(own)


def _say(text: str) -> None:
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} Controller: {text}", flush=True)
